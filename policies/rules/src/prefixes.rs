//! Finds the longest of many prefixes in one pass over a name: a radix tree in flat arrays.

use std::ops::Range;

const NONE: u32 = u32::MAX;

#[derive(Default)]
pub struct Prefixes {
    /// The root is first.
    nodes: Vec<Node>,
    /// Each node's label, eight bytes to a word.
    words: Vec<Word>,
    /// Each node's children, indexed by their first byte.
    children: Vec<u32>,
}

/// Stands for the first `depth` bytes that all the prefixes below it share.
struct Node {
    depth: usize,
    /// The bytes between the parent's branching byte and `depth`.
    label: Range<usize>,
    /// Which prefix ends here.
    found: u32,
    first_byte: u8,
    children: Range<usize>,
}

/// Up to eight bytes that a name must have at an offset.
struct Word {
    offset: usize,
    bytes: u64,
    mask: u64,
}

impl Prefixes {
    /// The prefixes must all differ.
    pub fn new<'a>(prefixes: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut sorted: Vec<_> = prefixes.zip(0..).collect();
        sorted.sort_unstable();
        let mut tree = Self::default();
        // Breadth first, since a guest's stack is small. A group's index is its node's.
        let mut groups = Vec::from_iter((!sorted.is_empty()).then_some((0, &sorted[..])));
        while let Some(&(start, group)) = groups.get(tree.nodes.len()) {
            let (first, last) = (group[0].0, group[group.len() - 1].0);
            let shared = first[start..].iter().zip(&last[start..]);
            let depth = start + shared.take_while(|(a, b)| a == b).count();
            let (found, longer) = match first.len() == depth {
                true => (group[0].1, &group[1..]),
                false => (NONE, group),
            };

            let first_byte = longer.first().map_or(0, |(prefix, _)| prefix[depth]);
            let children = tree.children.len();
            for branch in longer.chunk_by(|a, b| a.0[depth] == b.0[depth]) {
                let slot = children + usize::from(branch[0].0[depth] - first_byte);
                tree.children.resize(slot, NONE);
                tree.children.push(groups.len() as u32);
                groups.push((depth + 1, branch));
            }

            let label = tree.words.len();
            tree.words.extend((start..depth).step_by(8).map(|offset| {
                let mask = u64::MAX >> (64 - 8 * (depth - offset).min(8));
                let bytes = word_at(first, offset) & mask;
                Word {
                    offset,
                    bytes,
                    mask,
                }
            }));
            tree.nodes.push(Node {
                depth,
                label: label..tree.words.len(),
                found,
                first_byte,
                children: children..tree.children.len(),
            });
        }
        tree
    }

    /// The position, among those given to [`new`](Self::new), of the longest prefix of `name`.
    #[inline(always)]
    pub fn longest(&self, name: &[u8]) -> Option<usize> {
        let (mut longest, mut next) = (NONE, 0);
        while let Some(node) = self.nodes.get(next as usize) {
            let fits = |word: &Word| word_at(name, word.offset) & word.mask == word.bytes;
            if name.len() < node.depth
                || !node.label.is_empty() && !self.words[node.label.clone()].iter().all(fits)
            {
                break;
            }
            if node.found != NONE {
                longest = node.found;
            }
            let Some(byte) = name.get(node.depth) else {
                break;
            };
            let slot = node.children.start + usize::from(byte.wrapping_sub(node.first_byte));
            if slot >= node.children.end {
                break;
            }
            next = self.children[slot];
        }
        (longest != NONE).then_some(longest as usize)
    }
}

/// The eight bytes from `offset`, with zeros past the end.
#[inline(always)]
fn word_at(text: &[u8], offset: usize) -> u64 {
    let rest = &text[offset..];
    if let Some(bytes) = rest.first_chunk() {
        return u64::from_le_bytes(*bytes);
    }
    match text.last_chunk() {
        Some(bytes) => u64::from_le_bytes(*bytes) >> (64 - 8 * rest.len()),
        None => (rest.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::Prefixes;

    #[test]
    fn agrees_with_trying_every_prefix() {
        let mut rng = StdRng::seed_from_u64(1);
        // Mostly one letter, so that prefixes nest and labels grow long.
        let text = |rng: &mut StdRng| -> Vec<u8> {
            let letters = b"aaaaaaaaaaaaab\0\xff";
            let len = rng.random_range(0..24);
            (0..len).map(|_| *letters.choose(rng).unwrap()).collect()
        };
        for count in 0..200 {
            let prefixes: BTreeSet<_> = (0..count / 4).map(|_| text(&mut rng)).collect();
            let mut prefixes = Vec::from_iter(prefixes);
            prefixes.shuffle(&mut rng);
            let tree = Prefixes::new(prefixes.iter().map(Vec::as_slice));
            let names: Vec<_> = (0..200).map(|_| text(&mut rng)).collect();
            for name in names.iter().chain(&prefixes) {
                let expected = (0..prefixes.len())
                    .filter(|&it| name.starts_with(&prefixes[it]))
                    .max_by_key(|&it| prefixes[it].len());
                assert_eq!(tree.longest(name), expected, "{name:?} in {prefixes:?}");
            }
        }
    }
}

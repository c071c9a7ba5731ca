//! Reading a command's arguments.

use std::ops::RangeInclusive;

use fencepost_core::bounds::{
    NAME_BYTES, OWNER_BYTES, PATTERN_BYTES, PERMITS, QUEUE_PATIENCE, SET_BYTES, SET_NAMES, TOKENS,
};
use fencepost_core::{Limit, Millis, Owner, Patience, Pattern, Quoted, Request, Token};
use smallvec::SmallVec;

use crate::error::Error;

/// As much of an argument as an error repeats.
const ECHOED_BYTES: usize = 64;

/// The arguments that are yet to be read. Each `W` is Redis's string, or a test's bytes.
pub struct Parser<'a, W>(pub &'a [W]);

impl<'a, W: Copy + Into<&'a [u8]>> Parser<'a, W> {
    #[inline(always)]
    pub fn next(&mut self, what: &str) -> Result<&'a [u8], Error> {
        let word = self.0.split_off_first().map(|&word| word.into());
        word.ok_or_else(|| Error::new(format_args!("{what} is missing")))
    }

    /// Takes the next word if it is this keyword, in any case.
    #[inline]
    pub fn keyword(&mut self, keyword: &str) -> bool {
        let matches = (self.0.first()).is_some_and(|&word| is(word.into(), keyword));
        self.0 = &self.0[usize::from(matches)..];
        matches
    }

    #[inline]
    pub fn end(&self) -> Result<(), Error> {
        (self.0.first()).map_or(Ok(()), |&word| Err(unexpected(word.into())))
    }

    #[inline(always)]
    pub fn integer(&mut self, what: &str, range: RangeInclusive<i64>) -> Result<i64, Error> {
        let word = self.next(what)?;
        let number = atoi_simd::parse::<i64, false, false>(word).ok();
        (number.filter(|number| range.contains(number)))
            .ok_or_else(|| out_of_range(what, range.into_inner(), word))
    }

    #[inline]
    pub fn millis(&mut self, what: &str, least: i64) -> Result<Millis, Error> {
        Ok(Millis(
            self.integer(what, least..=Millis::MAX.0.into())? as u32
        ))
    }

    #[inline(always)]
    pub fn token(&mut self) -> Result<Token, Error> {
        Ok(Token(self.integer("token", 0..=TOKENS as i64 - 1)? as u64))
    }

    #[inline(always)]
    pub fn name(&mut self) -> Result<&'a [u8], Error> {
        check_name(self.next("name")?)
    }

    pub fn pattern(&mut self) -> Result<Pattern, Error> {
        match self.next("pattern")? {
            text if text.len() <= PATTERN_BYTES => Ok(Pattern::new(text)),
            text => Err(Error::new(format_args!(
                "pattern must be at most {PATTERN_BYTES} bytes long, not {}",
                text.len()
            ))),
        }
    }

    /// A count, and then that many words.
    fn counted(&mut self) -> Result<&'a [W], Error> {
        let count = self.integer("numkeys", 1..=SET_NAMES as i64)? as usize;
        let words = self.0.split_off(..count);
        words.ok_or_else(|| Error::new("numkeys is greater than the number of arguments"))
    }

    /// A set of names, sorted and each once, with the word that each was read from.
    pub fn names(
        &mut self,
    ) -> Result<impl ExactSizeIterator<Item = (&'a [u8], W)> + Clone + use<'a, W>, Error> {
        let words = self.counted()?;
        let mut names = SmallVec::<[_; 4]>::with_capacity(words.len());
        for &word in words {
            names.push((0, check_name(word.into())?, word));
        }
        let bytes: usize = names.iter().map(|(_, name, _)| name.len()).sum();
        if bytes > SET_BYTES {
            return Err(Error::new(format_args!(
                "a set's names must total at most {SET_BYTES} bytes, not {bytes}"
            )));
        }
        let shared = (names.iter()).fold(names[0].1, |shared, (_, name, _)| {
            shared_start(shared, name)
        });
        for (leading, name, _) in &mut names {
            *leading = leading_bytes(&name[shared.len()..]);
        }
        names.sort_unstable_by_key(|&(leading, name, _)| (leading, name));
        names.dedup_by_key(|&mut (leading, name, _)| (leading, name));
        Ok(names.into_iter().map(|(_, name, word)| (name, word)))
    }

    #[inline(always)]
    pub fn owner(&mut self) -> Result<Owner<'a>, Error> {
        let owner = self.next("owner")?;
        match owner.len() {
            1..=OWNER_BYTES => Ok(Owner(owner)),
            len => Err(Error::new(format_args!(
                "owner must be 1 to {OWNER_BYTES} bytes long, not {len}"
            ))),
        }
    }

    /// All that follows the names in `LOCK.ACQUIRE`.
    #[inline(always)]
    pub fn request(mut self) -> Result<Request<'a>, Error> {
        let owner = self.owner()?;
        let (mut ttl, mut patience, mut limit, mut priority) = (None, None, None, None);
        let mut mirror = None;
        while let Some(word) = self.0.split_off_first().map(|&word| word.into()) {
            if is(word, "TTL") {
                once(&mut ttl, self.millis("TTL", 1)?, "TTL")?;
            } else if is(word, "WAIT") {
                let wait = Some(self.millis("WAIT", 0)?).filter(|wait| *wait != Millis::ZERO);
                once(
                    &mut patience,
                    wait.map_or(Patience::Try, Patience::Wait),
                    "WAIT or QUEUE",
                )?;
            } else if is(word, "QUEUE") {
                let queue_ms = self.integer("QUEUE", 1..=QUEUE_PATIENCE.0.into())?;
                once(
                    &mut patience,
                    Patience::Queue(Millis(queue_ms as u32)),
                    "WAIT or QUEUE",
                )?;
            } else if is(word, "SHARED") {
                once(&mut limit, Limit::Shared, "SHARED or LIMIT")?;
            } else if is(word, "LIMIT") {
                let permits = self.integer("LIMIT", 1..=PERMITS.into())?;
                once(&mut limit, Limit::from(permits as u32), "SHARED or LIMIT")?;
            } else if is(word, "PRIORITY") {
                let range = i32::MIN.into()..=i32::MAX.into();
                once(
                    &mut priority,
                    self.integer("PRIORITY", range)? as i32,
                    "PRIORITY",
                )?;
            } else if is(word, "MIRROR") {
                once(&mut mirror, (), "MIRROR")?;
            } else {
                return Err(unexpected(word));
            }
        }
        if mirror.is_some() && limit.is_some_and(|limit| limit != Limit::EXCLUSIVE) {
            return Err(Error::new("MIRROR is only for exclusive locks"));
        }
        Ok(Request {
            owner,
            ttl,
            patience: patience.unwrap_or(Patience::Try),
            limit: limit.unwrap_or(Limit::EXCLUSIVE),
            priority: priority.unwrap_or(0),
            mirrors: mirror.is_some(),
        })
    }
}

#[inline]
pub fn once<T>(slot: &mut Option<T>, value: T, what: &str) -> Result<(), Error> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(Error::new(format_args!(
            "syntax error: {what} may be given only once"
        ))),
    }
}

#[inline]
fn check_name(name: &[u8]) -> Result<&[u8], Error> {
    match name.len() {
        0..=NAME_BYTES => Ok(name),
        len => Err(Error::new(format_args!(
            "name must be at most {NAME_BYTES} bytes long, not {len}"
        ))),
    }
}

fn shared_start<'a>(first: &'a [u8], second: &[u8]) -> &'a [u8] {
    match second.starts_with(first) {
        true => first,
        false => &first[..first.iter().zip(second).take_while(|(a, b)| a == b).count()],
    }
}

/// Orders texts as their first 8 bytes do, which spares a sort most of its byte comparisons.
fn leading_bytes(text: &[u8]) -> u64 {
    let places = text.iter().zip((0..8).rev());
    places.fold(0, |leading, (&byte, place)| {
        leading | u64::from(byte) << (8 * place)
    })
}

#[inline(always)]
fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

#[cold]
fn unexpected(word: &[u8]) -> Error {
    Error::new(format_args!("syntax error at {}", echo(word)))
}

#[cold]
fn out_of_range(what: &str, (min, max): (i64, i64), word: &[u8]) -> Error {
    let word = echo(word);
    Error::new(format_args!(
        "{what} must be an integer from {min} to {max}, not {word}"
    ))
}

fn echo(word: &[u8]) -> Quoted<'_> {
    Quoted(&word[..word.len().min(ECHOED_BYTES)])
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Whatever the words, the result is a request within bounds or one printable line.
    #[test]
    fn any_arguments_give_a_valid_request_or_a_clear_error() {
        let long = [b'x'; NAME_BYTES + 1];
        let known = "TTL ttl WAIT QUEUE SHARED LIMIT PRIORITY MIRROR 0 1 2 -1 +1 1.5 100001 4294967295 4294967296 \
                     9223372036854775808 -9223372036854775808 - a";
        let mut pool: Vec<&[u8]> = known.split(' ').map(str::as_bytes).collect();
        pool.extend([&long[..], &long[..OWNER_BYTES + 1], b"", b"\0\r\n\xff"]);
        let mut rng = StdRng::seed_from_u64(1);
        let mut accepted = 0;
        for _ in 0..300_000 {
            let noise: Vec<u8> = (0..rng.random_range(0..24)).map(|_| rng.random()).collect();
            let mut args: Vec<&[u8]> = (0..rng.random_range(0..8))
                .map(|_| *pool.choose(&mut rng).unwrap())
                .collect();
            if rng.random_ratio(1, 4) {
                args.insert(rng.random_range(0..=args.len()), &noise);
            }
            let mut words = Parser(&args);
            let checked = words.names().and_then(|names| {
                let names: Vec<_> = names.map(|(name, _)| name).collect();
                let request = words.request()?;
                assert!(names.is_sorted() && names.iter().all(|name| name.len() <= NAME_BYTES));
                assert!((1..=OWNER_BYTES).contains(&request.owner.0.len()));
                assert!(
                    request.ttl != Some(Millis::ZERO)
                        && request.limit != Limit::Closed
                        && request.limit.is_valid()
                );
                Ok(())
            });
            match checked {
                Ok(()) => accepted += 1,
                Err(Error(text)) => assert!(
                    text.starts_with("ERR ")
                        && text.len() < 400
                        && !text.contains(char::is_control),
                    "{text}"
                ),
            }
        }
        assert!(accepted > 1000, "only {accepted} were valid");
    }
}

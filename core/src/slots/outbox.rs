//! What a node has to send.
//!
//! No title is spoken of before the recovery file and the replicas have it. Say that a giver answered
//! "given" sooner, and then lost power or failed over: it would come back holding the slot, beside
//! the taker.

use std::collections::VecDeque;

use super::{Message, NodeId, Slots};
use crate::KeyBuf;
use crate::bounds::QUEUED_MESSAGES;
use crate::recovery::SyncId;

#[derive(Debug)]
pub enum Output {
    /// To one node, or to all others.
    Message(Option<NodeId>, Vec<u8>),
    /// For replicas and the AOF, as is the next.
    Lock(KeyBuf, Vec<u8>),
    Node(Vec<u8>),
}

/// A change of titles that may not be stored yet, and what waits for it.
struct Change {
    sync: SyncId,
    /// Known once the server has written its record.
    offset: Option<u64>,
    messages: VecDeque<Output>,
    slots: Slots,
}

#[derive(Default)]
pub struct Outbox {
    ready: VecDeque<Output>,
    changes: VecDeque<Change>,
}

impl Outbox {
    pub fn pop(&mut self) -> Option<Output> {
        self.ready.pop_front()
    }

    pub(super) fn replicate(&mut self, record: Output) {
        self.ready.push_back(record);
    }

    pub(super) fn send(&mut self, to: Option<NodeId>, message: &Message) {
        let output = Output::Message(to, message.encode());
        match (message, self.changes.back_mut()) {
            (Message::Ask { .. } | Message::Report(_), Some(Change { messages, .. })) => {
                if messages.len() == QUEUED_MESSAGES {
                    messages.pop_front();
                }
                messages.push_back(output);
            }
            _ => self.ready.push_back(output),
        }
    }

    pub(super) fn await_storage(&mut self, sync: SyncId) {
        self.changes.push_back(Change {
            sync,
            offset: None,
            messages: VecDeque::new(),
            slots: Slots::default(),
        });
    }

    /// Keeps slots closed until the last change is stored.
    pub(super) fn keep_closed(&mut self, slots: &Slots) {
        if let Some(change) = self.changes.back_mut() {
            change.slots |= slots;
        }
    }

    pub(super) fn unstored_slots(&self) -> Slots {
        let mut slots = Slots::default();
        (self.changes.iter()).for_each(|change| slots |= &change.slots);
        slots
    }

    pub(super) fn awaits_storage(&self) -> bool {
        !self.changes.is_empty()
    }

    /// `head` is the replication offset. Says whether any change has been stored.
    pub(super) fn note_storage(
        &mut self,
        head: u64,
        is_stored: impl Fn(SyncId, u64) -> bool,
    ) -> bool {
        // An offset would not cover a record that the server has yet to take.
        if (self.ready.iter()).all(|output| matches!(output, Output::Message(..))) {
            (self.changes.iter_mut()).for_each(|change| _ = change.offset.get_or_insert(head));
        }
        let before = self.changes.len();
        let is_over = |it: &mut Change| it.offset.is_some_and(|offset| is_stored(it.sync, offset));
        while let Some(mut change) = self.changes.pop_front_if(is_over) {
            self.ready.append(&mut change.messages);
        }
        self.changes.len() < before
    }
}

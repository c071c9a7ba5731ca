//! Replies, as values.

use std::ffi::{CStr, c_long};

use redis_module::raw;

use super::{Ctx, one_line};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The client is blocked, and is answered later.
    Later,
    Nil,
    Status(&'static CStr),
    /// It starts with its prefix, such as `ERR`.
    Error(String),
    Integer(u64),
    /// An array that needs no allocation.
    Triple([u64; 3]),
    Bytes(Vec<u8>),
    Array(Vec<Reply>),
    Map(Vec<(&'static str, Reply)>),
}

impl Reply {
    pub const OK: Self = Self::Status(c"OK");

    pub fn bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bytes(bytes.as_ref().to_vec())
    }
}

impl Ctx<'_> {
    /// Answers a command, with no call or drop in the way of the commonest replies.
    #[inline(always)]
    pub(super) fn conclude(self, reply: Reply) {
        match reply {
            Reply::Integer(number) => self.reply_integer(number),
            Reply::Triple(numbers) => self.reply_triple(numbers),
            _ => return self.reply(&reply),
        }
        std::mem::forget(reply);
    }

    #[inline(always)]
    fn reply_integer(self, number: u64) {
        // SAFETY: the context is a live command's.
        unsafe { api!(RedisModule_ReplyWithLongLong)(self.0, number as i64) };
    }

    #[inline(always)]
    fn reply_triple(self, numbers: [u64; 3]) {
        // SAFETY: the context is a live command's, and three elements follow.
        unsafe { api!(RedisModule_ReplyWithArray)(self.0, 3) };
        numbers
            .into_iter()
            .for_each(|number| self.reply_integer(number));
    }

    pub(super) fn reply(self, reply: &Reply) {
        // SAFETY: the context is a live command's, Redis copies each buffer, and every array or map
        // is followed by as many elements as it announces.
        unsafe {
            let bytes = |b: &[u8]| {
                api!(RedisModule_ReplyWithStringBuffer)(self.0, b.as_ptr().cast(), b.len())
            };
            match reply {
                Reply::Later => {}
                Reply::Nil => _ = api!(RedisModule_ReplyWithNull)(self.0),
                Reply::Status(text) => {
                    _ = api!(RedisModule_ReplyWithSimpleString)(self.0, text.as_ptr())
                }
                Reply::Error(text) => {
                    _ = api!(RedisModule_ReplyWithError)(self.0, one_line(text).as_ptr())
                }
                Reply::Integer(number) => self.reply_integer(*number),
                Reply::Bytes(buffer) => _ = bytes(buffer),
                Reply::Triple(numbers) => self.reply_triple(*numbers),
                Reply::Array(items) => {
                    api!(RedisModule_ReplyWithArray)(self.0, items.len() as c_long);
                    items.iter().for_each(|item| self.reply(item));
                }
                Reply::Map(fields) => {
                    api!(RedisModule_ReplyWithMap)(self.0, fields.len() as c_long);
                    for (name, value) in fields {
                        bytes(name.as_bytes());
                        self.reply(value);
                    }
                }
            }
        }
    }
}

//! Clients that wait for their reply.

use std::ffi::{c_int, c_void};

use fencepost_core::Caller;
use redis_module::raw;

use super::{Ctx, Event, OK, Reply, entry, guarded};

/// Redis must be told exactly once that the wait is over, even if the client has gone. Dropping
/// this does so.
pub struct Blocked {
    handle: *mut raw::RedisModuleBlockedClient,
    reply: Option<Reply>,
}

// SAFETY: Redis allows `UnblockClient`, the handle's only use, from any thread.
unsafe impl Send for Blocked {}

impl Ctx<'_> {
    /// Whether this is a command whose client can wait, and has not been made to yet.
    #[inline]
    pub fn may_block(self) -> bool {
        self.1.is_some_and(|is_blocked| !is_blocked.get()) && self.flags().may_block()
    }

    /// `None` unless it [may](Self::may_block).
    ///
    /// There is no server timeout: those run late, and on Redis 7.0 can lose a reply.
    pub fn block(self) -> Option<Blocked> {
        let is_blocked = self.1.filter(|_| self.may_block())?;
        // SAFETY: the context is a live command's, and the callbacks agree on the private data.
        let handle = unsafe {
            let handle =
                api!(RedisModule_BlockClient)(self.0, Some(send_reply), None, Some(free_reply), 0);
            api!(RedisModule_SetDisconnectCallback)(handle, Some(disconnected));
            handle
        };
        is_blocked.set(true);
        Some(Blocked {
            handle,
            reply: None,
        })
    }
}

impl Blocked {
    pub fn caller(&self) -> Caller {
        Caller(self.handle.addr())
    }

    pub fn answer(mut self, reply: Reply) {
        self.reply = Some(reply);
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let reply = self.reply.take().unwrap_or_else(entry::internal_error);
        // SAFETY: the handle is valid until this call, and `free_reply` takes the box back.
        unsafe {
            api!(RedisModule_UnblockClient)(self.handle, Box::into_raw(Box::new(reply)).cast())
        };
    }
}

unsafe extern "C" fn send_reply(
    ctx: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    // SAFETY: Redis passes a live context, whose private data is the box that `drop` made.
    guarded(|| unsafe {
        let reply = api!(RedisModule_GetBlockedClientPrivateData)(ctx).cast::<Reply>();
        Ctx::lent(ctx).reply(&*reply);
    });
    OK
}

unsafe extern "C" fn free_reply(_: *mut raw::RedisModuleCtx, reply: *mut c_void) {
    // SAFETY: Redis calls this once, with the box that `drop` made.
    drop(unsafe { Box::from_raw(reply.cast::<Reply>()) });
}

unsafe extern "C" fn disconnected(
    ctx: *mut raw::RedisModuleCtx,
    handle: *mut raw::RedisModuleBlockedClient,
) {
    // SAFETY: Redis lends the context for this call.
    entry::dispatch(
        unsafe { Ctx::lent(ctx) },
        Event::HungUp(Caller(handle.addr())),
    );
}

//! `MIRROR`: a plain key that shows a lease to clients that lock with `SET NX`.

use fencepost_core::{Change, Hold, Instant, Refusal};

use crate::clock::with_wall;
use crate::ffi::{Content, Ctx, Str, Target};

/// Brings the key up to date with a change to a mirrored lease. Another's key is never touched.
#[cold]
pub fn update(ctx: Ctx<'_>, now: Instant, name: Str<'_>, change: Change<'_>, is_heard: bool) {
    let replicate = |command, words: &[&[u8]]| {
        if is_heard {
            ctx.replicate_words(Target::Both, command, words);
        }
    };
    let Hold { owner, lease } = change.hold();
    let is_wanted = match (change, ctx.compare_key(name, owner.0)) {
        (_, Content::Other | Content::Marker) => return,
        (Change::Granted(_), _) | (Change::Renewed(_) | Change::Restated(_), Content::Same) => true,
        // In a half-moved slot the key may be on the other node, and a second would stop the move.
        (Change::Renewed(_) | Change::Restated(_), Content::Nothing)
            if is_routed_here(ctx, name) =>
        {
            true
        }
        (_, Content::Same) => false,
        (_, Content::Nothing) => return,
    };
    if !is_wanted {
        ctx.delete_key(name);
        return replicate(c"DEL", &[name.bytes()]);
    }
    let expires_ms = (with_wall(now).wall_us + lease.deadline.micros_since(now)).div_ceil(1000);
    ctx.set_string(name, owner.0, expires_ms);
    let expires = expires_ms.to_string();
    let words = [name.bytes(), owner.0, b"PXAT", expires.as_bytes()];
    replicate(c"SET", &words);
}

fn is_routed_here(ctx: Ctx<'_>, name: Str<'_>) -> bool {
    !ctx.flags().in_cluster() || ctx.probe(&[name.bytes()]).is_ok()
}

/// Redis keeps a command on a move's source while a key has its name, and the node then sends it on to
/// the target. But a mirror could not be renewed from there, and a script must stay with its data.
#[cold]
pub fn spare_redirection(ctx: Ctx<'_>, names: &[Str<'_>], refusal: Refusal) -> Refusal {
    let may_have_mirror = || names.iter().any(|&name| ctx.has_key_with_ttl(name));
    match refusal {
        Refusal::Ask(slot, _) if !ctx.may_block() || may_have_mirror() => {
            Refusal::SlotAwaited(slot)
        }
        refusal => refusal,
    }
}

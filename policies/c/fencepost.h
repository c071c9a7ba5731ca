// Write a Fencepost policy in C, with no libc. See docs/policy-abi.md.
//
//   clang --target=wasm32 -O2 -mbulk-memory -nostdlib -Wl,--no-entry -I policies/c p.c -o p.wasm

#ifndef FENCEPOST_H
#define FENCEPOST_H

#include <stdbool.h>
#include <stdint.h>

// BEGIN generated from policies/abi
#define FENCEPOST_LIMIT_SHARED 4294967295u // The `limit` of a `SHARED` request.
#define FENCEPOST_ENDING_RELEASED 1u // The holder released the lock.
#define FENCEPOST_ENDING_EXPIRED 2u // The lease ran out.
#define FENCEPOST_ENDING_REVOKED 3u // An operator revoked the grant.
#define FENCEPOST_ENDING_WITHDRAWN 4u // Replicas did not confirm the grant, and nobody was told of it.
#define FENCEPOST_REFUSAL_DENIED 0u // The client gets `POLICYDENIED`.
#define FENCEPOST_REFUSAL_QUEUE_FULL 1u // The client gets `QUEUEFULL`.
#define FENCEPOST_HOOK_ACQUIRE 1u // `on_acquire`, in the result of `fencepost_configure`.
#define FENCEPOST_HOOK_RENEW 2u // `on_renew`, likewise.
#define FENCEPOST_HOOK_QUEUE 4u // `on_queue`, likewise.
#define FENCEPOST_HOOK_NEST 8u // `on_nest`, likewise.
#define FENCEPOST_HOOK_END 16u // `on_end`, likewise.

struct fencepost_frame {
    int64_t now_ms;            // Milliseconds on a clock that starts at Unix time and never steps.
    uint32_t requested_ttl_ms; // The `TTL` that the client gave, or 0.
    uint32_t default_ttl_ms;   // `default-ttl` for a new request; the grant's own TTL for a lease.
    uint32_t max_ttl_ms;       // `max-ttl`. A longer answer is cut to it.
    uint32_t wait_ms;          // The `WAIT` or `QUEUE` that the client gave, or 0.
    uint32_t held_ms;          // Time since the grant, or 0 for a new request.
    int32_t priority;          // The `PRIORITY` that the client gave, or 0.
    uint32_t limit;            // 1 for an exclusive lock, n for `LIMIT n`, or `LIMIT_SHARED`.
    uint32_t holders;          // Holders of the name.
    uint32_t waiters;          // Requests in the name's queue, not counting this one.
    uint32_t will_wait;        // 1 if the request cannot be granted at once and will join the queue.
    uint32_t ending;           // For `on_end`, one of the `ENDING_` values.
    uint32_t name_len;         // Bytes in `name`.
    uint32_t owner_len;        // Bytes in `owner`.
    uint32_t held_name_len;    // For `on_nest`, bytes in `held_name`.
    uint32_t config_addr;      // For `fencepost_configure`, the address of the config.
    uint32_t config_len;       // For `fencepost_configure`, bytes in the config.
    uint32_t hold_max_ms;      // Set by `on_acquire`: the longest total hold, or 0.
    uint32_t hold_min_ms;      // Set by `on_acquire`: the shortest total hold, or 0.
    uint32_t expiry_delay_ms;  // Set by `on_acquire`: how long the name stays closed after an expiry, or 0.
    uint32_t refusal;          // Set with a negative result: one of the `REFUSAL_` values.
    uint32_t reason_len;       // Set with a negative result: bytes in `reason`.
    uint8_t reserved[164];     // Room for later fields, for which 0 will mean "not given".
    uint8_t owner[256];        // The owner of the request or lease.
    uint8_t name[1024];        // The name of the lock.
    uint8_t held_name[1024];   // For `on_nest`, a lock that the owner already holds.
    uint8_t reason[512];       // Set with a negative result: why, in UTF-8.
    uint8_t spare[1024];       // Room for later fields.
};
// END generated

// Defines the frame, under the given name, and tells the host where it is. Use it once.
#define FENCEPOST_POLICY(frame)                                          \
    static struct fencepost_frame frame;                                 \
    __attribute__((export_name("fencepost_abi_1")))                      \
    struct fencepost_frame *fencepost_abi_1(void) { return &frame; }

// Begins the definition of a hook, or of fencepost_configure.
#define FENCEPOST_HOOK(hook) __attribute__((export_name(#hook))) int64_t hook(void)

// The TTL that applies with no policy.
static inline uint32_t fencepost_ttl_ms(const struct fencepost_frame *frame) {
    return frame->requested_ttl_ms ? frame->requested_ttl_ms : frame->default_ttl_ms;
}

static inline bool fencepost_name_starts_with(const struct fencepost_frame *frame,
                                              const char *prefix) {
    for (uint32_t i = 0; prefix[i]; i++)
        if (i == frame->name_len || frame->name[i] != (uint8_t)prefix[i]) return false;
    return true;
}

// Leaves the reason in the frame. Return its result from the hook.
static inline int64_t fencepost_deny(struct fencepost_frame *frame, const char *reason) {
    uint32_t len = 0;
    for (; reason[len] && len < sizeof frame->reason; len++) frame->reason[len] = (uint8_t)reason[len];
    frame->reason_len = len;
    return -1;
}

#endif

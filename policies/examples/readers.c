// Names under "report:" are for reading: it refuses any request for them that is not SHARED.

#include "fencepost.h"

FENCEPOST_POLICY(frame)

FENCEPOST_HOOK(on_acquire) {
    if (fencepost_name_starts_with(&frame, "report:") && frame.limit != FENCEPOST_LIMIT_SHARED)
        return fencepost_deny(&frame, "reports are locked SHARED only");
    return fencepost_ttl_ms(&frame);
}

/*
 * On a cached image a flush and a FUA write are both syncs of one descriptor, and the host reports
 * a failed page to just one sync: whichever asks first. So a sync has succeeded only once all that
 * overlapped it have too. Only host_sync_await_others() suspends.
 */
#pragma once

#include "lbio_uring/lbio.h"

/*
 * Before any request is started. It sets `is_host_sync`; the other calls are only for requests that
 * have that flag.
 */
void host_sync_begin(struct lbio *request);
/* Returns its result, or -EINPROGRESS if that depends on syncs which are still in flight. */
int host_sync_end(struct lbio *request, int error);
/* After -EINPROGRESS. Returns the result. */
int host_sync_await_others(struct lbio *request);

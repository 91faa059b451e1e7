#include "source/stamp.h"

#include <fcntl.h>
#include <sys/stat.h>

static struct timespec time_of(struct statx_timestamp time)
{
    return (struct timespec){time.tv_sec, time.tv_nsec};
}

struct image_stamp image_stamp_take(const struct device *device)
{
    unsigned wanted = STATX_SIZE | STATX_MTIME | STATX_CTIME;
    struct statx image;
    /* Not fstat(), which NFS answers from its cache. */
    if (statx(device->fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, wanted, &image) != 0 ||
        (image.stx_mask & wanted) != wanted)
        return (struct image_stamp){0};
    return (struct image_stamp){true, image.stx_size, time_of(image.stx_mtime),
                                time_of(image.stx_ctime)};
}

static bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

bool image_stamp_rules_out_writes(const struct image_stamp *before, const struct image_stamp *now)
{
    /* Whole seconds would hide a write that came soon after ours. */
    return before->is_known && now->is_known && before->modified.tv_nsec != 0 &&
           before->size_bytes == now->size_bytes && is_same_time(before->modified, now->modified) &&
           is_same_time(before->changed, now->changed);
}

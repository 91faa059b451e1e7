#include "fuse/source.h"

#include "base/log.h"

#include <stdio.h>

static int settle_access(const struct options *options, const struct fs_verdict *verdict,
                         struct device *device)
{
    char why[sizeof(verdict->read_only_features) + 64] = "cannot be written";
    if (options->device.read_only)
        return 0;
    if (*verdict->read_only_features)
        snprintf(why, sizeof(why), "uses %s, which aiosfs cannot write",
                 verdict->read_only_features);
    else if (verdict->needs_replay && options->fs.skips_replay)
        snprintf(why, sizeof(why), "has a journal to replay, which norecovery forbids");
    else if (!device->read_only)
        return 0;
    if (!options->device.may_fall_back_to_read_only)
        return log_failure(-EROFS, "%s %s; mount with -o ro", device->path, why);
    log_line("%s %s; mounting it read-only", device->path, why);
    device->read_only = true;
    return 0;
}

int source_open(struct sched *sched, const struct options *options, struct device **device)
{
    struct fs_verdict verdict;
    int err = device_open(sched, options->source, &options->device, device);
    if (!err)
        err = fs_probe(*device, &verdict);
    return err ? err : settle_access(options, &verdict, *device);
}

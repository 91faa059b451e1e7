#include "access.h"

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
    if (device->log_device)
        device->log_device->read_only = true;
    return 0;
}

int open_and_settle_access(struct sched *sched, struct options *options, struct device **device,
                           struct fs_verdict *verdict)
{
    int err = source_open(sched, options->source, &options->device, device);
    if (!err)
        err = fs_probe_with_journal(*device, &options->device, verdict);
    if (err)
        return err;
    ext4_options_apply(&options->ext4, &options->fs);
    return settle_access(options, verdict, *device);
}

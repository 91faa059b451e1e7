/* aiosctl probe: opens a source as a mount would, and says what it finds. It writes nothing. */
#include "base/log.h"
#include "base/report.h"
#include "base/sysfs.h"
#include "commands.h"
#include "confine/confine.h"
#include "options/options.h"
#include "source/locate.h"

#include <e2p/e2p.h>
#include <unistd.h>

#define URING_SWITCH "/sys/module/fuse/parameters/enable_uring"

struct finding {
    struct sched *sched;
    struct options options;
    struct device *device;
    struct fs_verdict verdict;
    struct fs_inspection inspection;
    /* These are looked up before the process is confined. */
    int uring_switch;          /* its first character, or EOF */
    char ng_sibling[PATH_MAX]; /* empty without one */
};

static int open_volume(void *argument)
{
    struct finding *finding = argument;
    int err = source_open(finding->sched, finding->options.source, &finding->options.device,
                          &finding->device);
    if (!err)
        err = fs_probe_with_journal(finding->device, &finding->options.device, &finding->verdict);
    return err;
}

static int inspect_volume(void *argument)
{
    struct finding *finding = argument;
    return fs_inspect(finding->device, &finding->verdict, &finding->inspection);
}

static int look(struct finding *finding)
{
    int err = sched_call(finding->sched, 0, open_volume, finding);
    if (err)
        return err;
    FILE *file = fopen(URING_SWITCH, "re");
    finding->uring_switch = file ? fgetc(file) : EOF;
    if (file)
        fclose(file);
    if (!sysfs_ng_sibling(finding->device->claim_fds[0], finding->ng_sibling))
        *finding->ng_sibling = '\0';
    if (finding->options.confines)
        confine(finding->device);
    return finding->device->is_in_use ? 0 : sched_call(finding->sched, 0, inspect_volume, finding);
}

static const char *kind_of(const struct fs_verdict *verdict)
{
    uint32_t old_incompat = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_RECOVER |
                            EXT2_FEATURE_INCOMPAT_META_BG;
    uint32_t old_ro_compat =
        EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE;
    if ((verdict->super.s_feature_incompat & ~old_incompat) ||
        (verdict->super.s_feature_ro_compat & ~old_ro_compat))
        return "ext4";
    return verdict->super.s_feature_compat & EXT3_FEATURE_COMPAT_HAS_JOURNAL ? "ext3" : "ext2";
}

static const char *state_of(const struct finding *finding)
{
    uint16_t state = finding->verdict.super.s_state;
    if (finding->device->is_in_use)
        return "in use; unmount it first";
    if ((state & EXT2_ERROR_FS) || *finding->inspection.flaw.text ||
        finding->inspection.has_wrong_counts)
        return "has errors; run e2fsck";
    if (finding->inspection.has_fast_commits)
        return "has fast commits, which a mount replays";
    if (finding->verdict.needs_replay)
        return "has a journal to replay, which a mount does";
    return state & EXT2_VALID_FS ? "clean" : "not cleanly unmounted; run e2fsck";
}

static void describe_volume(struct report *report, const struct finding *finding)
{
    const struct fs_verdict *verdict = &finding->verdict;
    const struct ext2_super_block *super = &verdict->super;
    char text[1024];
    report_string(report, "source", finding->options.source);
    report_value(report, "partition", "%u", finding->device->partition);
    report_value(report, "offset", "%" PRIu64, finding->device->start_bytes);
    report_string(report, "type", kind_of(verdict));
    snprintf(text, sizeof(text), "%.*s", (int)sizeof(super->s_volume_name), super->s_volume_name);
    report_string(report, "label", text);
    e2p_uuid_to_str((void *)super->s_uuid, text);
    report_string(report, "uuid", text);
    report_value(report, "size_bytes", "%" PRIu64,
                 verdict->geometry.block_count << verdict->geometry.block_shift);
    report_value(report, "block_bytes", "%" PRIu32, verdict->geometry.block_bytes);
    fs_name_features(super, text, sizeof(text));
    report_string(report, "features", text);
    report_string(report, "state", state_of(finding));
}

static void describe_access(struct report *report, const struct finding *finding)
{
    const char *features = finding->verdict.read_only_features;
    const char *flaw = finding->inspection.flaw.text;
    char why[sizeof(struct reason) + 64] = "";
    if (*features)
        snprintf(why, sizeof(why), "aiosfs can only read volumes with %s", features);
    else if (*flaw)
        snprintf(why, sizeof(why), "it %s", flaw);
    else if (finding->device->read_only)
        snprintf(why, sizeof(why), "the source is write-protected, or not yours to write");
    report_flag(report, "in_use", finding->device->is_in_use);
    report_flag(report, "needs_replay", finding->verdict.needs_replay);
    report_flag(report, "writable", !*why);
    report_string(report, "why_read_only", why);
}

static const char ALLOW_IO_URING[] = "allow io_uring: sysctl kernel.io_uring_disabled=0, a higher "
                                     "ulimit -l, or a seccomp profile that has it";

static void describe_backend(struct report *report, const struct finding *finding)
{
    const struct device *device = finding->device;
    char step[2 * PATH_MAX + 256] = "";
    if (finding->sched->ring_error)
        snprintf(step, sizeof(step), "%s", ALLOW_IO_URING);
    else if (device->lacks_passthrough_rights && *finding->ng_sibling)
        snprintf(step, sizeof(step), "for passthrough, run as root or setfacl -m u:%u:rw %s",
                 getuid(), finding->ng_sibling);
    report_string(report, "backend", device->backend->name);
    report_string(report, "why_no_passthrough",
                  device->why_no_passthrough ? device->why_no_passthrough : "");
    report_string(report, "faster_backend", step);
}

static void describe_transport(struct report *report, const struct finding *finding)
{
    int setting = finding->uring_switch;
    const char *step = "";
    if (finding->sched->ring_error)
        step = ALLOW_IO_URING;
    else if (setting == EOF)
        step = "use Linux 6.14 or later, with the fuse module loaded";
    else if (setting != 'Y')
        step = "as root: echo Y >" URING_SWITCH;
    bool uses_ring = !*step && finding->options.transport != TRANSPORT_DEV;
    report_string(report, "transport",
                  TRANSPORT_NAMES[uses_ring ? TRANSPORT_URING : TRANSPORT_DEV]);
    report_string(report, "faster_transport", step);
}

static int look_and_report(struct finding *finding, bool as_json)
{
    int err = sched_start(&finding->options.sched, &finding->sched);
    if (err)
        return err;
    err = look(finding);
    if (!err) {
        struct report report = report_begin(stdout, as_json);
        describe_volume(&report, finding);
        describe_access(&report, finding);
        describe_backend(&report, finding);
        describe_transport(&report, finding);
        report_end(&report);
    }
    if (finding->device)
        source_close(finding->device);
    sched_stop(finding->sched);
    return err;
}

int probe(const char *source, char *options, bool as_json)
{
    struct finding finding = {0};
    options_init(&finding.options);
    bool is_usable = (!options || options_parse_list(options, &finding.options)) &&
                     (finding.options.source = locate_source(source));
    /* Whatever the options say, the question is whether it could be written. */
    finding.options.device.read_only = false;
    finding.options.device.may_fall_back_to_read_only = finding.options.device.only_looks = true;
    int err = is_usable ? look_and_report(&finding, as_json) : -EINVAL;
    options_free(&finding.options);
    return err;
}

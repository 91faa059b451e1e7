#include "confine/confine.h"

#include "lbio_uring/nvme.h"

#include <linux/landlock.h>
#include <sys/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CAPABILITY(number) (UINT64_C(1) << (number))

static uint64_t needed_capabilities(const struct device *device)
{
    uint64_t needed = 0;
    if (device->backend->uses_ring)
        needed |= CAPABILITY(CAP_IPC_LOCK); /* to register more than the memlock limit */
    if (device->is_image)
        needed |= CAPABILITY(CAP_LEASE); /* on another user's file */
    if (device->is_image || (device->log_device && device->log_device->is_image))
        needed |= CAPABILITY(CAP_SYS_RESOURCE); /* or its owner's quota would fail root's writes */
    if (device->nvme && device->nvme->needs_admin)
        needed |= CAPABILITY(CAP_SYS_ADMIN);
    return needed;
}

/* Takes from `*kept` those that the thread never had. */
static bool drop_capabilities(uint64_t *kept)
{
    cap_t had = cap_get_proc();
    cap_t wanted = cap_init();
    for (cap_value_t each = 0; each < cap_max_bits(); each++) {
        cap_flag_value_t is_held = CAP_CLEAR;
        cap_get_flag(had, each, CAP_EFFECTIVE, &is_held);
        if (is_held == CAP_SET && (*kept & CAPABILITY(each))) {
            cap_set_flag(wanted, CAP_PERMITTED, 1, &each, CAP_SET);
            cap_set_flag(wanted, CAP_EFFECTIVE, 1, &each, CAP_SET);
        } else {
            *kept &= ~CAPABILITY(each);
            cap_drop_bound(each);
        }
    }
    bool has_dropped = cap_set_proc(wanted) == 0;
    cap_free(wanted);
    cap_free(had);
    return has_dropped;
}

/* With no rule at all, so that it opens no file and no TCP connection. What is open stays so. */
static bool enter_landlock(void)
{
    /* For each version of the interface, how many rights on files it knows. */
    static const unsigned file_rights[] = {0, 13, 14, 15, 15, 16};
    const long first_with_tcp = 4;
    const uint64_t bind_and_connect = 3;
    long version = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
    if (version < 1)
        return false;
    /* Debian 12's struct landlock_ruleset_attr lacks the second field. */
    uint64_t denied[] = {
        (UINT64_C(1) << file_rights[min_u64(version, ARRAY_LEN(file_rights) - 1)]) - 1,
        version >= first_with_tcp ? bind_and_connect : 0,
    };
    int ruleset = (int)syscall(SYS_landlock_create_ruleset, denied, sizeof(denied), 0);
    if (ruleset < 0)
        return false;
    bool has_entered = syscall(SYS_landlock_restrict_self, ruleset, 0) == 0;
    close(ruleset);
    return has_entered;
}

/* Linux keeps each of these for each thread. */
static int confine_thread(void *argument)
{
    struct confinement *confinement = argument;
    confinement->has_no_new_privs &= prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
    confinement->has_dropped_capabilities &= drop_capabilities(&confinement->kept_capabilities);
    confinement->has_landlock &= enter_landlock();
    confinement->has_seccomp &= limit_system_calls();
    return 0;
}

struct confinement confine(const struct device *device)
{
    struct sched *sched = device->sched;
    struct confinement confinement = {
        .has_dropped_capabilities = true,
        .kept_capabilities = needed_capabilities(device),
        .has_no_new_privs = true,
        .has_seccomp = true,
        .has_landlock = true,
        .has_restricted_rings = sched->config.restricts_rings && !sched->ring_error,
    };
    prepare_sanitizers();
    for (unsigned worker = 0; worker < sched->config.workers; worker++)
        sched_call(sched, worker, confine_thread, &confinement);
    confine_thread(&confinement);
    return confinement;
}

void confinement_report(const struct confinement *confinement, struct report *report)
{
    char names[128] = "";
    for (cap_value_t each = 0; each < cap_max_bits(); each++) {
        if (!(confinement->kept_capabilities & CAPABILITY(each)))
            continue;
        char *name = cap_to_name(each);
        size_t used = strlen(names);
        snprintf(names + used, sizeof(names) - used, "%s%s", used ? " " : "", name);
        cap_free(name);
    }
    report_begin_group(report, "confinement");
    report_flag(report, "capabilities_dropped", confinement->has_dropped_capabilities);
    report_string(report, "capabilities_kept", names);
    report_flag(report, "no_new_privs", confinement->has_no_new_privs);
    report_flag(report, "seccomp", confinement->has_seccomp);
    report_flag(report, "landlock", confinement->has_landlock);
    report_flag(report, "restricted_rings", confinement->has_restricted_rings);
    report_end_group(report);
}

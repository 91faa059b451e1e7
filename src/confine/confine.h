/*
 * Giving up every right that serving an open volume does not take, since a crafted volume may take
 * over the process that parses it. docs/security.md says what is left.
 */
#pragma once

#include "base/report.h"
#include "lbio_uring/device.h"

/* What is in force. A mechanism that the kernel or a container refuses is left out. */
struct confinement {
    bool has_dropped_capabilities;
    uint64_t kept_capabilities; /* a bit for each */
    bool has_no_new_privs;
    bool has_seccomp;
    bool has_landlock;
    bool has_restricted_rings;
};

/* From the main thread, for itself, the device's workers and all later threads. */
struct confinement confine(const struct device *device);
void confinement_report(const struct confinement *confinement, struct report *report);

/* system_calls.c. For the calling thread, which must have no_new_privs. */
bool limit_system_calls(void);
/* sanitizers.c: lets a sanitizer report from a confined process. Does nothing without one. */
void prepare_sanitizers(void);

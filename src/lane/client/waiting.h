/*
 * Whether to sleep or to spin while a device works. That depends on how quickly this machine's CPUs
 * wake, so both are tried. All threads try the same at once: where they crowd the CPUs, each one's
 * time depends on what the others do.
 */
#pragma once

#include "base/util.h"

struct wait_average {
    _Atomic uint64_t ns;
    _Atomic uint64_t reads; /* that it stands for */
};

/* Zeroed, it spins. Threads may lose each other's updates, which only blurs an average. */
struct waiting {
    _Atomic uint64_t reads;
    struct wait_average sleeping;
    struct wait_average spinning;
    atomic_bool prefers_sleeping;
};

bool waiting_should_spin(const struct waiting *waiting);
void waiting_note(struct waiting *waiting, bool has_spun, uint64_t elapsed_ns);

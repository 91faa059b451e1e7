/*
 * Whether a thread spins or sleeps while the device works. Sleeping wins where a CPU wakes quickly,
 * and spinning where it does not, so the thread tries both now and then.
 */
#pragma once

#include "base/util.h"

/* Zeroed, it sleeps. */
struct waiting {
    uint64_t reads;
    uint64_t sleeping_ns; /* moving averages of a read's time */
    uint64_t spinning_ns;
    bool prefers_spinning;
};

bool waiting_should_spin(const struct waiting *waiting);
/* After a read that waited as it was told. */
void waiting_note(struct waiting *waiting, uint64_t elapsed_ns);

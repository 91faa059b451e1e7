/* What hooks.c asks of a trial. */
#pragma once

#include "base/util.h"

#define CACHE_BYTES MIB

void hooks_next_trial(void);

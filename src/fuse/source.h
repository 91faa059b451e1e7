/* Opening the source, and settling whether it will be written. From a fiber; these log their
 * failures. */
#pragma once

#include "fuse/options.h"

/* The device may be set even on failure. */
int source_open(struct sched *sched, const struct options *options, struct device **device);

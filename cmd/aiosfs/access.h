/* Opening the source, and settling whether it will be written. From a fiber; these log their
 * failures. */
#pragma once

#include "options/options.h"

/* It reads only what finding the volume takes. The device may be set even on failure. */
int open_and_settle_access(struct sched *sched, struct options *options, struct device **device,
                           struct fs_verdict *verdict);

/* What this process's control groups allow it. */
#pragma once

#include "base/util.h"

/* The lowest limit of its group and of those above it, or UINT64_MAX. */
uint64_t cgroup_memory_limit(void);

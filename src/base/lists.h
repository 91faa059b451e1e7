/* libbsd's intrusive lists and trees. */
#pragma once

#include <bsd/sys/queue.h>
#include <bsd/sys/tree.h>

/* RB_GENERATE_STATIC relies on a macro that glibc lacks. */
#define RB_DEFINE(name, type, field, compare)                                                      \
    RB_GENERATE_INTERNAL(name, type, field, compare, __attribute__((unused)) static)

/*
 * Functions of the product that the linker wraps for this program alone: to make a seed repeat its
 * run exactly, and to break one safeguard at a time, which shows that the rig can fail.
 */
#pragma once

#include "base/util.h"

void hooks_seed(unsigned seed);
/* False if no safeguard has that name. */
bool hooks_break(const char *safeguard);

/* Reads a recovered tree through a kernel mount, and puts each file to the oracle. */
#pragma once

#include "oracle.h"

/* Logs what is wrong. */
bool tree_is_allowed(const struct history *history, struct crash crash, const char *root);

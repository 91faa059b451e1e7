/* Takes one of the product's safeguards away, which shows that the rig can fail. */
#pragma once

#include "base/util.h"

/* False if no safeguard has that name. */
bool break_safeguard(const char *name);

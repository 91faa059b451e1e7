/* What a drive with a volatile cache may hold after losing power. */
#pragma once

#include "support/test_device.h"

/*
 * Applies to `medium`, which holds what the drive began with, every write that FLUSH or FUA had
 * made durable by `cut_at`, and an arbitrary subset of the sectors of the others already sent.
 */
void cut_power(const struct test_device *drive, uint64_t cut_at, unsigned *random_state,
               uint8_t *medium);

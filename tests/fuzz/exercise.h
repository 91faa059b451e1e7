/* Reading and changing everything on a volume. On a sound base no call fails. */
#pragma once

#include "fs/fs.h"
#include "trial.h"

extern const unsigned EXERCISE_STEPS;

void exercise(struct fs *fs, const struct trial *trial, struct outcome *outcome);

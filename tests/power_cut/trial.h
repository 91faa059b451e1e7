/* One seed: a workload on a fresh volume, and the states in which its trace can be cut short. */
#pragma once

#include "fs/fs.h"
#include "volumes.h"

enum medium {
    MEDIUM_BY_SEED,
    MEDIUM_DRIVE,
    MEDIUM_IMAGE,
};

struct trial_options {
    struct fs_config config;
    const struct family *family;
    enum medium medium;
    bool has_log_device;   /* as for an external journal */
    const char *save_path; /* where each state is put before it is judged, or NULL */
};

/* True if every state is sound. Otherwise the last line that it logs says how to repeat that. */
bool trial_run(const struct trial_options *options, struct image *image, unsigned seed);

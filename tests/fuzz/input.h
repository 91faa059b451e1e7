/* The fuzzer's bytes, and the trial that they stand for. Any bytes are an input. */
#pragma once

#include "trial.h"

enum value_source {
    VALUE_ITSELF,
    VALUE_ADDED,   /* to what is there */
    VALUE_FLIPPED, /* names a bit of what is there */
    VALUE_BLOCK,   /* names a region, for its block's number */
    VALUE_INODE,   /* names a region, for its owner's number */
    VALUE_SOURCES,
};

/* Each field is taken modulo its range. */
struct input_patch {
    uint16_t region; /* among those of the target */
    uint16_t offset;
    uint8_t width_shift;
    uint8_t source;
    uint8_t repeats;
    uint8_t stride_words;
    uint32_t value;
};

struct input {
    uint8_t base;
    uint8_t options;
    uint8_t first_step;
    uint8_t unused;
    struct input_patch patches[MAX_PATCHES];
};

/* The structures that a target damages; 0 if there is no such target. */
unsigned target_structures(const char *name);
/* Returns the number of patches. */
size_t input_read(const uint8_t *bytes, size_t size, struct input *input);
void input_decode(unsigned structures, const uint8_t *bytes, size_t size, struct trial *trial);

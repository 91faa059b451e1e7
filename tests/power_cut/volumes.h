/* The volumes that the rig runs on. A family is the formats that one --format takes in turn. */
#pragma once

#include "support/image.h"

struct family;

/* NULL if there is none. */
const struct family *family_named(const char *name);
/* Whether it can recover these volumes. docs/durability.md says why not. */
bool family_suits_kernel(const struct family *family);
bool family_suits_e2fsck(const struct family *family);
/* Once, after kernel_attach(). */
int family_prepare(const struct family *family);
/* The same seed and number give the same layout, UUID and hash seed. */
void family_format(const struct family *family, struct image *image, unsigned seed,
                   unsigned volume_number);

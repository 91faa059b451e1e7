/* The volumes that the rig runs on. A family is the formats that one --format takes in turn. */
#pragma once

#include "support/image.h"

struct family;

/* NULL if there is none. */
const struct family *family_named(const char *name);
/* Once, after kernel_attach(). */
int family_prepare(const struct family *family);
/* The same seed and number give the same layout, UUID and hash seed. */
void family_format(const struct family *family, struct image *image, unsigned seed,
                   unsigned volume_number);

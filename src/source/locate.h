/* Finding the volume: by its label, and within a whole disk. These log why they fail. */
#pragma once

#include "source/source.h"

/* As LABEL=NAME is. */
bool source_is_tag(const char *source);
/*
 * For a path or a tag such as LABEL=: a path to free() that holds in any working directory, or
 * NULL.
 */
char *locate_source(const char *source);
/* Narrows a claimed device to its volume. What is no volume is left for the caller to refuse. */
int locate_volume(struct device *device, const struct source_options *options);

/* foreign.c: refuses the device, if it knows the format of what lies at its start. */
int refuse_foreign_format(const struct device *device);
/* Past every back end and cache of ours. What lies past the end reads as zeros. */
void peek_at(const struct device *device, uint64_t position, void *bytes, size_t count);

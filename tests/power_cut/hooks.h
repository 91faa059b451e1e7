/*
 * Functions of the product that the linker wraps for this program alone: to make a seed repeat its
 * run exactly, and to make rare things common.
 */
#pragma once

#include "base/util.h"

/* meson.build must name the function too, and only calls from other files are wrapped. */
#define WRAP(name) extern __typeof__(name) __real_##name, __wrap_##name

struct inode;

void hooks_seed(unsigned seed);

/*
 * Makes this fiber treat the inode as too large for one transaction, which no file of the rig's is.
 * Its blocks are freed over several, and it is an orphan after an unlink or during a link.
 */
void hooks_split_transactions(const struct inode *inode);
void hooks_stop_splitting(void);

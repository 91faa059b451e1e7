/*
 * Directories. Callers hold the directory's lock: shared to read, exclusive to change. After a
 * change they store the inode, even on failure, since it may have grown.
 */
#pragma once

#include "dir/bookmarks.h"
#include "format/dir_leaf.h"
#include "inode/contents.h"

/* At worst the index gains a level, and a node at each level below the root splits, as does a leaf.
 */
#define DIR_ADD_CREDITS (2 * CONTENTS_ADD_CREDITS + 4 + 2 * (2 + BLOCK_ALLOC_CREDITS))
#define DIR_EDIT_CREDITS 1

/* Where a name is. It pins its block, and is good until the directory next changes. */
struct dir_spot {
    struct inode *dir;
    struct page *buffer;
    dir_entry *entry;
};

/* Call it, with no handle, before adding a name. */
int dir_prepare_change(struct inode *dir, enum space_class space_class);

/* Release the spot whatever the result. Finds ".." too. */
int dir_find(struct inode *dir, struct name name, struct dir_spot *spot);
void dir_spot_release(struct dir_spot *spot);
int dir_lookup(struct inode *dir, struct name name, uint32_t *ino);

/* The name must be absent. */
int dir_add(struct handle *handle, struct inode *dir, struct name name, const struct inode *target,
            enum space_class space_class);
int dir_remove(struct handle *handle, struct dir_spot *spot);
int dir_repoint(struct handle *handle, struct dir_spot *spot, const struct inode *target);
/* Gives a new directory its first block. */
int dir_format(struct handle *handle, struct inode *dir, uint32_t parent_ino,
               enum space_class space_class);

/* A name that stays in the directory is listed once, however the directory changes meanwhile. */
int dir_list(struct inode *dir, struct bookmarks *bookmarks, uint64_t cookie, dir_visitor *visit,
             void *context);
/* Brings the first leaves of a directory without an index into the cache, if it can. */
void dir_fetch_ahead(struct inode *dir);
/* All but "." and "..", in one go: the cookies are of no use. */
int dir_visit_names(struct inode *dir, dir_visitor *visit, void *context);
/* -ENOTEMPTY if it is not. */
int dir_check_empty(struct inode *dir);

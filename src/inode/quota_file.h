/*
 * Finding and adding entries in one quota file. Its blocks are metadata. Entries are never removed.
 * Callers keep others from changing the file meanwhile.
 */
#pragma once

#include "inode/contents.h"

/* A new block at each level, and the header, a parent and two leaves that were there. */
#define QUOTA_ADD_CREDITS (QUOTA_TREE_LEVELS * CONTENTS_ADD_CREDITS + 4)

struct quota_file {
    struct inode *inode; /* NULL if the volume has none of this kind */
    struct page *header_buffer;
    struct quota_header *header;
};

/* Both are NULL if the id has no entry. */
struct quota_spot {
    struct page *buffer; /* to put */
    struct quota_entry *entry;
};

/* Close the file whatever the result. */
int quota_file_open(struct inode_table *table, enum quota_kind kind, struct quota_file *file);
void quota_file_close(struct quota_file *file);
int quota_file_find(struct quota_file *file, uint32_t id, struct quota_spot *spot);
/* With the file's inode locked exclusively. The id must have no entry. The caller stores the inode.
 */
int quota_file_add(struct handle *handle, struct quota_file *file, uint32_t id);
/* After a change. */
void quota_entry_keep_in_use(struct quota_entry *entry);

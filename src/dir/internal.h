/* What the files of this folder share. */
#pragma once

#include "dir/dir.h"
#include "format/htree_node.h"
#include "inode/inline.h"

/* names.c */
uint8_t dir_entry_type(const struct inode *dir, mode_t mode);
struct name_hash dir_hash(const struct inode *dir, uint8_t version, struct name name);
struct name_hash dir_entry_hash(const struct inode *dir, uint8_t version, const dir_entry *entry);
bool dir_accepts_name(const struct inode *dir, struct name name);
/* NULL if the leaf lacks the name. */
dir_entry *dir_match(const struct inode *dir, struct page *leaf, struct name name);

/* inline.c: a private page that shows an inline directory as the leaf that it would become. */
int dir_read_inline(struct inode *dir, struct page **leaf);
/* Makes the stored entry of that name like `wanted`, or removes it if that has no inode. */
int dir_edit_inline(struct handle *handle, struct inode *dir, const dir_entry *wanted);

/* list.c: finds a name as dir_list() shows it. */
int dir_find_locked(struct inode *dir, struct name shown, struct dir_spot *spot);

/* blocks.c */
struct block_format dir_block_format(const struct inode *dir);
bool dir_is_indexed(const struct inode *dir);
uint32_t dir_block_count(const struct inode *dir);
int dir_read(struct inode *dir, uint32_t lblk, enum block_kind kind, struct page **buffer);
/*
 * Unless the first is cached, reads several leaves at once: those at these places of `table`, or
 * without one, these blocks.
 */
void dir_fetch_leaves(struct inode *dir, const htree_table *table, uint32_t first, uint32_t end);
/* For a directory without an index: the first block from `*lblk` on, or NULL at the end. */
int dir_read_next_leaf(struct inode *dir, uint32_t *lblk, struct page **buffer);
int dir_grow(struct handle *handle, struct inode *dir, enum block_kind kind,
             enum space_class space_class, uint32_t *lblk, struct page **buffer);
/* Seals a changed block as what it is, and journals it. */
void dir_dirty(struct handle *handle, struct inode *dir, struct page *buffer);

struct new_entry {
    struct name name;
    uint32_t ino;
    uint8_t type;
    enum space_class space_class;
};

/* -ENOSPC if the leaf has no gap for it. */
int dir_insert(struct handle *handle, struct inode *dir, struct page *leaf,
               const struct new_entry *entry);

/* htree.c: the way from the root to a leaf. */
struct htree_level {
    struct page *buffer;
    htree_table *table;
    unsigned index;
};

struct htree_path {
    struct inode *dir;
    struct htree_level levels[HTREE_MAX_LEVELS];
    unsigned depth; /* of the lowest level */
    uint8_t hash_version;
};

/* Release the path whatever the result. */
int htree_open(struct inode *dir, struct htree_path *path);
unsigned htree_max_depth(const struct inode *dir);
int htree_seek(struct htree_path *path, uint32_t hash);
int htree_read_leaf(struct htree_path *path, struct page **leaf);
/* The key of the next leaf. False if there is none. */
bool htree_next_key(const struct htree_path *path, uint32_t *key);
int htree_advance(struct htree_path *path);
void htree_release(struct htree_path *path);
uint32_t htree_hash(const struct htree_path *path, struct name name);
int htree_find(struct inode *dir, struct name name, struct dir_spot *spot);

/* htree_grow.c */
int htree_add(struct handle *handle, struct inode *dir, const struct new_entry *entry);
/* Indexes a directory whose one block is `first`. */
int htree_create(struct handle *handle, struct inode *dir, struct page *first,
                 enum space_class space_class);

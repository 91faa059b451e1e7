/* A directory block that holds names. */
#pragma once

#include "base/shared_types.h"
#include "format/ext4.h"

typedef struct ext2_dir_entry_2 dir_entry;

static inline struct name name_of(const char *text)
{
    return (struct name){text, strlen(text)};
}

static inline struct name dir_entry_name(const dir_entry *entry)
{
    return (struct name){entry->name, entry->name_len};
}

static inline uint32_t dir_entry_bytes(size_t name_length)
{
    return round_up(offsetof(dir_entry, name) + name_length, 4);
}

bool name_equals(struct name a, struct name b);
bool name_is_dots(struct name name);
uint8_t dir_type_of_mode(mode_t mode);
/* 0 if the type is unknown. */
mode_t dir_mode_of_type(uint8_t type);

/* The bytes that entries may fill. */
uint32_t dir_leaf_capacity(const struct block_format *format);
void dir_leaf_init(const struct block_format *format, uint8_t *block);
const char *dir_leaf_verify(const struct block_format *format, const uint8_t *block);
void dir_leaf_seal(const struct block_format *format, uint8_t *block);

/* The entry in use after `entry`, or the first if that is NULL. NULL at the end. */
dir_entry *dir_leaf_next(const struct block_format *format, uint8_t *block, dir_entry *entry);
dir_entry *dir_leaf_find(const struct block_format *format, uint8_t *block, struct name name);
/* Encrypted names that ignore case have both halves of their hash behind them. May be NULL. */
const uint32_t *dir_entry_stored_hash(const dir_entry *entry);
/* False if no gap is wide enough. */
bool dir_leaf_insert(const struct block_format *format, uint8_t *block, struct name name,
                     uint32_t ino, uint8_t type);
/* Copies a sound run of entries to `offset`, behind all others. False if it does not fit. */
bool dir_leaf_append(const struct block_format *format, uint8_t *block, uint32_t offset,
                     const uint8_t *entries, uint32_t bytes);
void dir_leaf_remove(uint8_t *block, dir_entry *entry);
/* Rewrites the block to hold just these entries, which must lie outside it and fit. */
void dir_leaf_pack(const struct block_format *format, uint8_t *block, dir_entry *const *entries,
                   size_t count);

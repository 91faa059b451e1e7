/* Extended attributes as they lie at the end of an inode, or in a block of their own. */
#pragma once

#include "format/dir_leaf.h"
#include "format/superblock.h"

enum xattr_space {
    XATTR_SPACE_USER = 1,
    XATTR_SPACE_ACL_ACCESS = 2,
    XATTR_SPACE_ACL_DEFAULT = 3,
    XATTR_SPACE_TRUSTED = 4,
    XATTR_SPACE_SECURITY = 6,
    XATTR_SPACE_SYSTEM = 7,
};

enum xattr_place {
    XATTR_IN_INODE,
    XATTR_IN_BLOCK,
};

struct xattr_key {
    uint8_t space;
    struct name name; /* without the space's prefix */
};

/* Points into the area that it was parsed from. */
struct xattr {
    struct xattr_key key;
    const uint8_t *value;
    uint32_t value_bytes;
    enum xattr_place place;
    uint32_t value_ino;  /* under ea_inode: where the value is, unless this is 0 */
    uint32_t entry_hash; /* with `value_ino` */
};

struct xattr_list {
    struct xattr *items;
    size_t count;
    size_t capacity;
};

int xattr_key_parse(const char *full_name, struct xattr_key *key);
/* NULL for a space that programs do not see. */
const char *xattr_space_prefix(uint8_t space);

void xattr_list_add(struct xattr_list *list, const struct xattr *xattr);
struct xattr *xattr_list_find(const struct xattr_list *list, struct xattr_key key);

/* For an entry whose value is in an inode, and has that checksum. */
uint32_t xattr_entry_hash(struct name name, uint32_t value_checksum);

/* Verifies the area, and adds its attributes to `list` unless that is NULL. */
const char *xattr_area_parse(const struct geometry *geometry, const uint8_t *area, size_t bytes,
                             enum xattr_place place, struct xattr_list *list);
/* Whether those of the list that belong in `place` fit there. */
bool xattr_area_fits(const struct xattr_list *list, enum xattr_place place, size_t bytes);
/* Sorts the list, which must not point into `area`. A block gets one reference, and no seal. */
void xattr_area_pack(struct xattr_list *list, enum xattr_place place, uint8_t *area, size_t bytes);

const char *xattr_block_verify(const struct geometry *geometry, uint64_t pblk,
                               const uint8_t *block);
void xattr_block_seal(const struct geometry *geometry, uint64_t pblk, uint8_t *block);
/* How many inodes share the block. */
uint32_t *xattr_block_references(uint8_t *block);

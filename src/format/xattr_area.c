#include "format/xattr_area.h"

#include "base/checksum.h"

#include <ext2fs/ext2_ext_attr.h>

typedef struct ext2_ext_attr_header block_header;
typedef struct ext2_ext_attr_entry area_entry;

enum {
    END_MARK_BYTES = 4,
    MAX_NAME_BYTES = 255,
    MAX_VALUE_BYTES = 1 << 24,
};

static const char *const PREFIXES[] = {
    [XATTR_SPACE_USER] = "user.",
    [XATTR_SPACE_ACL_ACCESS] = "system.posix_acl_access",
    [XATTR_SPACE_ACL_DEFAULT] = "system.posix_acl_default",
    [XATTR_SPACE_TRUSTED] = "trusted.",
    [XATTR_SPACE_SECURITY] = "security.",
    [10] = "gnu.",
};

const char *xattr_space_prefix(uint8_t space)
{
    return space < ARRAY_LEN(PREFIXES) ? PREFIXES[space] : NULL;
}

int xattr_key_parse(const char *full_name, struct xattr_key *key)
{
    for (unsigned space = 0; space < ARRAY_LEN(PREFIXES); space++) {
        const char *prefix = PREFIXES[space];
        if (!prefix || strncmp(full_name, prefix, strlen(prefix)) != 0)
            continue;
        *key = (struct xattr_key){space, name_of(full_name + strlen(prefix))};
        if (prefix[strlen(prefix) - 1] != '.')
            return key->name.length == 0 ? 0 : -EOPNOTSUPP;
        if (key->name.length == 0)
            return -EINVAL;
        return key->name.length <= MAX_NAME_BYTES ? 0 : -ERANGE;
    }
    return -EOPNOTSUPP;
}

void xattr_list_add(struct xattr_list *list, const struct xattr *xattr)
{
    list->items = grow_array(list->items, &list->capacity, list->count + 1, sizeof(*xattr));
    list->items[list->count++] = *xattr;
}

struct xattr *xattr_list_find(const struct xattr_list *list, struct xattr_key key)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].key.space == key.space && name_equals(list->items[i].key.name, key.name))
            return &list->items[i];
    return NULL;
}

static size_t header_bytes(enum xattr_place place)
{
    return place == XATTR_IN_BLOCK ? sizeof(block_header) : sizeof(uint32_t);
}

/* Value offsets count from the block's start, but in an inode from the first entry. */
static size_t value_base(enum xattr_place place)
{
    return place == XATTR_IN_BLOCK ? 0 : header_bytes(place);
}

static size_t entry_bytes(size_t name_length)
{
    return round_up(sizeof(area_entry) + name_length, 4);
}

const char *xattr_area_parse(const struct geometry *geometry, const uint8_t *area, size_t bytes,
                             enum xattr_place place, struct xattr_list *list)
{
    size_t at = header_bytes(place);
    if (bytes < at + END_MARK_BYTES || *(const uint32_t *)area != EXT2_EXT_ATTR_MAGIC)
        return place == XATTR_IN_BLOCK ? "bad xattr magic" : NULL;

    size_t values_from = bytes;
    size_t value_total = 0;
    while (*(const uint32_t *)(area + at) != 0) {
        const area_entry *entry = (const void *)(area + at);
        at += entry_bytes(entry->e_name_len);
        if (at + END_MARK_BYTES > bytes)
            return "xattr entries run past their end";
        size_t padded = entry->e_value_inum ? 0 : round_up(entry->e_value_size, 4);
        size_t value_at = padded ? value_base(place) + entry->e_value_offs : bytes;
        if ((entry->e_value_inum != 0 && !geometry->has_xattr_inodes) || value_at > bytes ||
            padded > bytes - value_at)
            return "bad xattr value";
        if (entry->e_value_inum && entry->e_value_size > MAX_VALUE_BYTES)
            return "an xattr's value is too long";
        if (memchr(entry + 1, 0, entry->e_name_len))
            return "bad xattr name";
        values_from = min_u64(values_from, value_at);
        value_total += padded;
        if (list)
            xattr_list_add(list,
                           &(struct xattr){
                               {entry->e_name_index, {(char *)(entry + 1), entry->e_name_len}},
                               area + value_at,
                               entry->e_value_size,
                               place,
                               entry->e_value_inum,
                               entry->e_hash,
                           });
    }
    bool overlaps = values_from < at + END_MARK_BYTES || value_total > bytes - values_from;
    return overlaps ? "xattr values overlap" : NULL;
}

static size_t bytes_in_area(const struct xattr *xattr)
{
    return xattr->value_ino ? 0 : round_up(xattr->value_bytes, 4);
}

bool xattr_area_fits(const struct xattr_list *list, enum xattr_place place, size_t bytes)
{
    size_t needed = 0;
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].place == place)
            needed += entry_bytes(list->items[i].key.name.length) + bytes_in_area(&list->items[i]);
    return needed == 0 || header_bytes(place) + needed + END_MARK_BYTES <= bytes;
}

static int compare_xattrs(const void *left, const void *right)
{
    const struct xattr_key *a = &((const struct xattr *)left)->key;
    const struct xattr_key *b = &((const struct xattr *)right)->key;
    if (a->space != b->space)
        return compare_u64(a->space, b->space);
    if (a->name.length != b->name.length)
        return compare_u64(a->name.length, b->name.length);
    return memcmp(a->name.text, b->name.text, a->name.length);
}

static uint32_t rotate_in(uint32_t hash, unsigned bits, uint32_t value)
{
    return (hash << bits | hash >> (32 - bits)) ^ value;
}

/* Over `char` as this machine has it, since that is all that older e2fsck accepts. */
static uint32_t entry_hash(struct name name, const uint8_t *padded_value, size_t padded_bytes)
{
    uint32_t hash = 0;
    for (size_t i = 0; i < name.length; i++)
        hash = rotate_in(hash, 5, (uint32_t)name.text[i]);
    for (size_t at = 0; at < padded_bytes; at += 4)
        hash = rotate_in(hash, 16, *(const uint32_t *)(padded_value + at));
    return hash;
}

uint32_t xattr_entry_hash(struct name name, uint32_t value_checksum)
{
    return entry_hash(name, (const uint8_t *)&value_checksum, sizeof(value_checksum));
}

void xattr_area_pack(struct xattr_list *list, enum xattr_place place, uint8_t *area, size_t bytes)
{
    ASSERT(xattr_area_fits(list, place, bytes));
    if (list->count > 1)
        qsort(list->items, list->count, sizeof(*list->items), compare_xattrs);
    memset(area, 0, bytes);
    size_t at = header_bytes(place);
    size_t value_at = bytes;
    uint32_t block_hash = 0;
    for (size_t i = 0; i < list->count; i++) {
        const struct xattr *xattr = &list->items[i];
        if (xattr->place != place)
            continue;
        size_t padded = bytes_in_area(xattr);
        value_at -= padded;
        if (padded)
            memcpy(area + value_at, xattr->value, xattr->value_bytes);
        area_entry *entry = (void *)(area + at);
        *entry = (area_entry){
            .e_name_len = xattr->key.name.length,
            .e_name_index = xattr->key.space,
            .e_value_offs = padded ? value_at - value_base(place) : 0,
            .e_value_inum = xattr->value_ino,
            .e_value_size = xattr->value_bytes,
            .e_hash = xattr->value_ino ? xattr->entry_hash
                                       : entry_hash(xattr->key.name, area + value_at, padded),
        };
        memcpy(entry + 1, xattr->key.name.text, xattr->key.name.length);
        block_hash = rotate_in(block_hash, 16, entry->e_hash);
        at += entry_bytes(xattr->key.name.length);
    }
    if (place == XATTR_IN_BLOCK)
        *(block_header *)area = (block_header){
            .h_magic = EXT2_EXT_ATTR_MAGIC, .h_refcount = 1, .h_blocks = 1, .h_hash = block_hash};
    else if (at > header_bytes(place))
        *(uint32_t *)area = EXT2_EXT_ATTR_MAGIC;
}

static uint32_t block_checksum(const struct geometry *geometry, uint64_t pblk, const uint8_t *block)
{
    return crc32c_without_field(crc32c(geometry->checksum_seed, &pblk, sizeof(pblk)), block,
                                geometry->block_bytes, offsetof(block_header, h_checksum),
                                sizeof(uint32_t));
}

const char *xattr_block_verify(const struct geometry *geometry, uint64_t pblk, const uint8_t *block)
{
    const block_header *header = (const void *)block;
    if (geometry->has_checksums && header->h_checksum != block_checksum(geometry, pblk, block))
        return BAD_CHECKSUM;
    if (header->h_blocks != 1 || header->h_refcount == 0)
        return "bad xattr block header";
    return xattr_area_parse(geometry, block, geometry->block_bytes, XATTR_IN_BLOCK, NULL);
}

void xattr_block_seal(const struct geometry *geometry, uint64_t pblk, uint8_t *block)
{
    if (geometry->has_checksums)
        ((block_header *)block)->h_checksum = block_checksum(geometry, pblk, block);
}

uint32_t *xattr_block_references(uint8_t *block)
{
    return &((block_header *)block)->h_refcount;
}

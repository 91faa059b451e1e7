#include "format/htree_node.h"

#include "base/checksum.h"

#include <ext2fs/ext2fs.h>

/* To older code, an index block looks like a leaf with "." and "..", or with nothing. */
enum {
    PARENT_AT = 12,
    ROOT_INFO_AT = 24,
    ROOT_TABLE_AT = 32,
    NODE_TABLE_AT = 8,
};

static const struct ext2fs_nls_table *unicode(void)
{
    return ext2fs_load_nls_table(EXT4_ENC_UTF8_12_1);
}

bool name_is_unicode(struct name name)
{
    /* The test that decides whether a name is hashed as it is. */
    const uint8_t *bytes = (const uint8_t *)name.text;
    return ext2fs_casefold_cmp(unicode(), bytes, name.length, bytes, name.length) == 0;
}

bool name_equals_but_for_case(struct name a, struct name b)
{
    return name_equals(a, b) || ext2fs_casefold_cmp(unicode(), (const uint8_t *)a.text, a.length,
                                                    (const uint8_t *)b.text, b.length) == 0;
}

struct name_hash hash_name(const struct geometry *geometry, uint8_t version, bool folds_case,
                           struct name name)
{
    if (geometry->hash_is_unsigned)
        version += EXT2_HASH_LEGACY_UNSIGNED;
    struct name_hash hash = {0};
    ext2fs_dirhash2(version, name.text, (int)name.length, folds_case ? unicode() : NULL,
                    folds_case ? EXT4_CASEFOLD_FL : 0, geometry->hash_seed, &hash.major,
                    &hash.minor);
    /* The kernel keeps the highest hash to mean the end of a directory. */
    hash.major = min_u64(hash.major & ~(uint32_t)HASH_CONTINUES, UINT32_MAX - 3);
    return hash;
}

static uint32_t table_at(bool is_root)
{
    return is_root ? ROOT_TABLE_AT : NODE_TABLE_AT;
}

static unsigned table_limit(const struct block_format *format, bool is_root)
{
    uint32_t tail_bytes = format->has_checksums ? sizeof(struct ext2_dx_tail) : 0;
    return (format->block_bytes - table_at(is_root) - tail_bytes) / sizeof(htree_table);
}

htree_table *htree_table_of(uint8_t *block, bool is_root)
{
    return (htree_table *)(block + table_at(is_root));
}

struct ext2_dx_root_info *htree_root_info(uint8_t *block)
{
    return (struct ext2_dx_root_info *)(block + ROOT_INFO_AT);
}

dir_entry *htree_root_parent(uint8_t *block)
{
    return (dir_entry *)(block + PARENT_AT);
}

void htree_root_init(const struct block_format *format, uint8_t *block, uint32_t ino,
                     uint32_t parent_ino, uint8_t dir_type, uint8_t hash_version)
{
    struct block_format whole_block = {.block_bytes = format->block_bytes};
    dir_leaf_init(&whole_block, block);
    dir_leaf_insert(&whole_block, block, name_of("."), ino, dir_type);
    dir_leaf_insert(&whole_block, block, name_of(".."), parent_ino, dir_type);
    *htree_root_info(block) = (struct ext2_dx_root_info){
        .hash_version = hash_version,
        .info_length = sizeof(struct ext2_dx_root_info),
    };
    htree_table *table = htree_table_of(block, true);
    *htree_size(table) = (struct ext2_dx_countlimit){table_limit(format, true), 1};
    table[0].block = 1;
}

void htree_node_init(const struct block_format *format, uint8_t *block, const htree_table *entries,
                     unsigned count)
{
    dir_leaf_init(&(struct block_format){.block_bytes = format->block_bytes}, block);
    htree_table *table = htree_table_of(block, false);
    memcpy(table, entries, count * sizeof(*table));
    *htree_size(table) = (struct ext2_dx_countlimit){table_limit(format, false), count};
}

static struct ext2_dx_tail *tail_of(htree_table *table)
{
    return (struct ext2_dx_tail *)&table[htree_size(table)->limit];
}

static uint32_t checksum(const struct block_format *format, uint8_t *block, htree_table *table)
{
    uint32_t sum = crc32c(format->seed, block, (uint8_t *)&table[htree_size(table)->count] - block);
    return crc32c_without_field(sum, tail_of(table), sizeof(struct ext2_dx_tail),
                                offsetof(struct ext2_dx_tail, dt_checksum), sizeof(uint32_t));
}

static const char *verify_root(const struct block_format *format, uint8_t *block)
{
    const struct ext2_dx_root_info *info = htree_root_info(block);
    if (((dir_entry *)block)->rec_len != PARENT_AT || htree_root_parent(block)->name_len != 2)
        return "bad dot entries in an htree root";
    bool is_keyed = format->has_encrypted_names && info->hash_version == EXT2_HASH_SIPHASH;
    if ((info->hash_version > EXT2_HASH_TEA && !is_keyed) || info->info_length != sizeof(*info) ||
        (info->unused_flags & EXT2_HASH_FLAG_INCOMPAT))
        return "unknown kind of htree";
    return info->indirect_levels < HTREE_MAX_LEVELS ? NULL : "htree too deep";
}

const char *htree_verify(const struct block_format *format, uint8_t *block, bool is_root)
{
    htree_table *table = htree_table_of(block, is_root);
    const struct ext2_dx_countlimit *size = htree_size(table);
    if (size->limit != table_limit(format, is_root) || size->count == 0 ||
        size->count > size->limit)
        return "bad number of htree entries";
    if (format->has_checksums && !format->skips_checksum &&
        tail_of(table)->dt_checksum != checksum(format, block, table))
        return BAD_CHECKSUM;
    for (unsigned i = 2; i < size->count; i++)
        if (table[i].hash < table[i - 1].hash)
            return "htree entries out of order";
    return is_root ? verify_root(format, block) : NULL;
}

void htree_seal(const struct block_format *format, uint8_t *block, bool is_root)
{
    htree_table *table = htree_table_of(block, is_root);
    if (format->has_checksums)
        tail_of(table)->dt_checksum = checksum(format, block, table);
}

unsigned htree_search(htree_table *table, uint32_t hash)
{
    unsigned low = 1;
    unsigned high = htree_size(table)->count;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        if (table[middle].hash <= hash)
            low = middle + 1;
        else
            high = middle;
    }
    return low - 1;
}

void htree_insert(htree_table *table, unsigned index, uint32_t hash, uint32_t lblk)
{
    struct ext2_dx_countlimit *size = htree_size(table);
    ASSERT(index > 0 && size->count < size->limit);
    memmove(&table[index + 1], &table[index], (size->count - index) * sizeof(*table));
    table[index] = (htree_table){.hash = hash, .block = lblk};
    size->count++;
}

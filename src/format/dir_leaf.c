#include "format/dir_leaf.h"

#include "base/checksum.h"

#include <sys/stat.h>

static const mode_t MODES[EXT2_FT_MAX] = {
    [EXT2_FT_REG_FILE] = S_IFREG, [EXT2_FT_DIR] = S_IFDIR,  [EXT2_FT_CHRDEV] = S_IFCHR,
    [EXT2_FT_BLKDEV] = S_IFBLK,   [EXT2_FT_FIFO] = S_IFIFO, [EXT2_FT_SOCK] = S_IFSOCK,
    [EXT2_FT_SYMLINK] = S_IFLNK,
};

bool name_equals(struct name a, struct name b)
{
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

bool name_is_dots(struct name name)
{
    return name_equals(name, name_of(".")) || name_equals(name, name_of(".."));
}

uint8_t dir_type_of_mode(mode_t mode)
{
    for (unsigned type = 1; type < EXT2_FT_MAX; type++)
        if (MODES[type] == (mode & S_IFMT))
            return type;
    return EXT2_FT_UNKNOWN;
}

mode_t dir_mode_of_type(uint8_t type)
{
    return type < EXT2_FT_MAX ? MODES[type] : 0;
}

static dir_entry *entry_at(const void *base, uint32_t offset)
{
    return (dir_entry *)((uint8_t *)base + offset);
}

/* A whole block of 64 KiB does not fit in the field, and has two stand-ins. */
static uint32_t record_bytes(const dir_entry *entry)
{
    return entry->rec_len == 0 || entry->rec_len == UINT16_MAX ? EXT2_MAX_BLOCK_SIZE
                                                               : entry->rec_len;
}

static void set_record_bytes(dir_entry *entry, uint32_t bytes)
{
    entry->rec_len = min_u64(bytes, UINT16_MAX);
}

uint32_t dir_leaf_capacity(const struct block_format *format)
{
    return format->block_bytes - (format->has_checksums ? sizeof(struct ext2_dir_entry_tail) : 0);
}

void dir_leaf_init(const struct block_format *format, uint8_t *block)
{
    memset(block, 0, format->block_bytes);
    set_record_bytes(entry_at(block, 0), dir_leaf_capacity(format));
}

/* The checksum hides in an entry that looks unused. */
static struct ext2_dir_entry_tail make_tail(const struct block_format *format, const uint8_t *block)
{
    return (struct ext2_dir_entry_tail){
        .det_rec_len = sizeof(struct ext2_dir_entry_tail),
        .det_reserved_name_len = EXT2_DIR_NAME_LEN_CSUM,
        .det_checksum = crc32c(format->seed, block, dir_leaf_capacity(format)),
    };
}

static bool name_is_sound(const struct block_format *format, const dir_entry *entry)
{
    if (entry->name_len == 0 || dir_entry_bytes(entry->name_len) > record_bytes(entry))
        return false;
    return format->has_encrypted_names ||
           !(memchr(entry->name, '/', entry->name_len) || memchr(entry->name, 0, entry->name_len));
}

const char *dir_leaf_verify(const struct block_format *format, const uint8_t *block)
{
    uint32_t capacity = dir_leaf_capacity(format);
    if (format->has_checksums && !format->skips_checksum) {
        struct ext2_dir_entry_tail tail = make_tail(format, block);
        if (memcmp(block + capacity, &tail, sizeof(tail)) != 0)
            return BAD_CHECKSUM;
    }
    for (uint32_t offset = 0; offset < capacity;) {
        const dir_entry *entry = entry_at(block, offset);
        if (capacity - offset < dir_entry_bytes(1) || record_bytes(entry) < dir_entry_bytes(1) ||
            record_bytes(entry) % 4 != 0 || record_bytes(entry) > capacity - offset)
            return "bad directory entry length";
        if (entry->inode != 0 && !name_is_sound(format, entry))
            return "bad name in a directory entry";
        offset += record_bytes(entry);
    }
    return NULL;
}

void dir_leaf_seal(const struct block_format *format, uint8_t *block)
{
    if (format->has_checksums) {
        struct ext2_dir_entry_tail tail = make_tail(format, block);
        memcpy(block + dir_leaf_capacity(format), &tail, sizeof(tail));
    }
}

dir_entry *dir_leaf_next(const struct block_format *format, uint8_t *block, dir_entry *entry)
{
    dir_entry *end = entry_at(block, dir_leaf_capacity(format));
    entry = entry ? entry_at(entry, record_bytes(entry)) : entry_at(block, 0);
    while (entry < end && entry->inode == 0)
        entry = entry_at(entry, record_bytes(entry));
    return entry < end ? entry : NULL;
}

dir_entry *dir_leaf_find(const struct block_format *format, uint8_t *block, struct name name)
{
    dir_entry *end = entry_at(block, dir_leaf_capacity(format));
    size_t last = name.length - 1;
    /* Names of one length often share a prefix, so their last bytes tell most of them apart. */
    for (dir_entry *entry = entry_at(block, 0); entry < end && name.length > 0;
         entry = entry_at(entry, record_bytes(entry)))
        if (entry->name_len == name.length && entry->inode != 0 &&
            entry->name[last] == name.text[last] && memcmp(entry->name, name.text, last) == 0)
            return entry;
    return NULL;
}

const uint32_t *dir_entry_stored_hash(const dir_entry *entry)
{
    uint32_t used = dir_entry_bytes(entry->name_len);
    bool has_room = used + 2 * sizeof(uint32_t) <= record_bytes(entry);
    return has_room ? (const uint32_t *)entry_at(entry, used) : NULL;
}

static void fill_entry(dir_entry *entry, uint32_t bytes, struct name name, uint32_t ino,
                       uint8_t type)
{
    memset(entry, 0, dir_entry_bytes(name.length));
    entry->inode = ino;
    set_record_bytes(entry, bytes);
    entry->name_len = name.length;
    entry->file_type = type;
    memcpy(entry->name, name.text, name.length);
}

bool dir_leaf_insert(const struct block_format *format, uint8_t *block, struct name name,
                     uint32_t ino, uint8_t type)
{
    uint32_t needed = dir_entry_bytes(name.length);
    uint32_t capacity = dir_leaf_capacity(format);
    for (uint32_t offset = 0; offset < capacity;) {
        dir_entry *entry = entry_at(block, offset);
        uint32_t used = entry->inode ? dir_entry_bytes(entry->name_len) : 0;
        uint32_t gap = record_bytes(entry) - used;
        if (gap >= needed) {
            set_record_bytes(entry, used);
            fill_entry(entry_at(entry, used), gap, name, ino, type);
            return true;
        }
        offset += record_bytes(entry);
    }
    return false;
}

/* The record that reaches `old_end` is to end at `new_end`. */
static void move_end(uint8_t *block, uint32_t old_end, uint32_t new_end)
{
    uint32_t last = 0;
    while (last + record_bytes(entry_at(block, last)) < old_end)
        last += record_bytes(entry_at(block, last));
    set_record_bytes(entry_at(block, last), new_end - last);
}

bool dir_leaf_append(const struct block_format *format, uint8_t *block, uint32_t offset,
                     const uint8_t *entries, uint32_t bytes)
{
    uint32_t capacity = dir_leaf_capacity(format);
    if (offset + bytes > capacity)
        return false;
    move_end(block, capacity, offset);
    memcpy(block + offset, entries, bytes);
    move_end(block, offset + bytes, capacity);
    return true;
}

void dir_leaf_remove(uint8_t *block, dir_entry *entry)
{
    uint32_t bytes = record_bytes(entry);
    memset(entry, 0, dir_entry_bytes(entry->name_len));
    dir_entry *heir = entry_at(block, 0);
    while (heir != entry && entry_at(heir, record_bytes(heir)) != entry)
        heir = entry_at(heir, record_bytes(heir));
    set_record_bytes(heir, heir == entry ? bytes : record_bytes(heir) + bytes);
}

void dir_leaf_pack(const struct block_format *format, uint8_t *block, dir_entry *const *entries,
                   size_t count)
{
    dir_leaf_init(format, block);
    uint32_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t left = dir_leaf_capacity(format) - offset;
        uint32_t bytes = dir_entry_bytes(entries[i]->name_len);
        ASSERT(bytes <= left);
        fill_entry(entry_at(block, offset), i + 1 < count ? bytes : left,
                   dir_entry_name(entries[i]), entries[i]->inode, entries[i]->file_type);
        offset += bytes;
    }
}

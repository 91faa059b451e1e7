#include "format/inode_record.h"

#include "base/checksum.h"

#include <sys/sysmacros.h>

enum {
    BASE_BYTES = EXT2_GOOD_OLD_INODE_SIZE,
    SECTOR_SHIFT = 9,
    EPOCH_BITS = 2,
    EPOCH_MASK = (1 << EPOCH_BITS) - 1,
};

#define FIELD_AT(field) offsetof(struct ext2_inode_large, field)

static uint32_t used_bytes(const struct geometry *geometry, const struct ext2_inode_large *raw)
{
    return BASE_BYTES + (geometry->inode_bytes > BASE_BYTES ? raw->i_extra_isize : 0);
}

static bool has_checksum_high(const struct geometry *geometry, const struct ext2_inode_large *raw)
{
    return used_bytes(geometry, raw) >= FIELD_AT(i_checksum_hi) + sizeof(uint16_t);
}

uint32_t inode_checksum_seed(const struct geometry *geometry, uint32_t ino, uint32_t generation)
{
    uint32_t identity[] = {ino, generation};
    return crc32c(geometry->checksum_seed, identity, sizeof(identity));
}

static uint32_t slot_checksum(const struct geometry *geometry, uint32_t ino, const uint8_t *slot)
{
    const struct ext2_inode_large *raw = (const void *)slot;
    uint32_t sum = inode_checksum_seed(geometry, ino, raw->i_generation);
    sum = crc32c_without_field(sum, slot, BASE_BYTES, FIELD_AT(osd2.linux2.l_i_checksum_lo), 2);
    size_t rest = geometry->inode_bytes - BASE_BYTES;
    if (!has_checksum_high(geometry, raw))
        return (uint16_t)crc32c(sum, slot + BASE_BYTES, rest);
    return crc32c_without_field(sum, slot + BASE_BYTES, rest, FIELD_AT(i_checksum_hi) - BASE_BYTES,
                                2);
}

const char *inode_slot_verify(const struct geometry *geometry, uint32_t ino, const uint8_t *slot)
{
    const struct ext2_inode_large *raw = (const void *)slot;
    if (used_bytes(geometry, raw) > geometry->inode_bytes || used_bytes(geometry, raw) % 4 != 0)
        return "bad extra size";
    if (!geometry->has_checksums)
        return NULL;
    uint32_t stored = raw->osd2.linux2.l_i_checksum_lo;
    if (has_checksum_high(geometry, raw))
        stored |= (uint32_t)raw->i_checksum_hi << 16;
    return stored == slot_checksum(geometry, ino, slot) ? NULL : BAD_CHECKSUM;
}

void inode_slot_seal(const struct geometry *geometry, uint32_t ino, uint8_t *slot)
{
    if (!geometry->has_checksums)
        return;
    struct ext2_inode_large *raw = (void *)slot;
    uint32_t sum = slot_checksum(geometry, ino, slot);
    raw->osd2.linux2.l_i_checksum_lo = sum;
    if (has_checksum_high(geometry, raw))
        raw->i_checksum_hi = sum >> 16;
}

uint8_t *inode_slot_spare(const struct geometry *geometry, uint8_t *slot, size_t *bytes)
{
    uint32_t used = used_bytes(geometry, (void *)slot);
    *bytes = used > BASE_BYTES && used < geometry->inode_bytes ? geometry->inode_bytes - used : 0;
    return slot + used;
}

static struct timespec decode_time(uint32_t seconds, uint32_t extra)
{
    return (struct timespec){
        .tv_sec = (int32_t)seconds + ((int64_t)(extra & EPOCH_MASK) << 32),
        .tv_nsec = min_u64(extra >> EPOCH_BITS, NS_PER_S - 1),
    };
}

static void encode_time(struct timespec time, uint32_t *seconds, uint32_t *extra)
{
    *seconds = time.tv_sec;
    uint32_t epoch = (time.tv_sec - (int32_t)time.tv_sec) >> 32 & EPOCH_MASK;
    *extra = epoch | (uint32_t)time.tv_nsec << EPOCH_BITS;
}

bool inode_record_has_project(const struct inode_record *record)
{
    return record->extra_bytes >= FIELD_AT(i_projid) + sizeof(uint32_t) - BASE_BYTES;
}

struct timespec inode_time_clamp(uint16_t extra_bytes, struct timespec time)
{
    /* The extra parts of ctime, mtime and atime end there. */
    bool has_extra = extra_bytes >= FIELD_AT(i_crtime) - BASE_BYTES;
    int64_t latest = INT32_MAX + (has_extra ? (int64_t)EPOCH_MASK << 32 : 0);
    if (time.tv_sec <= INT32_MIN)
        return (struct timespec){.tv_sec = INT32_MIN};
    if (time.tv_sec >= latest)
        return (struct timespec){.tv_sec = latest};
    return has_extra ? time : (struct timespec){.tv_sec = time.tv_sec};
}

/*
 * How much of our struct this slot holds. Working on a copy of that makes absent fields zero. Linux
 * takes an extra size of 0, which leaves no place for xattrs either, to mean all of it.
 */
static size_t known_bytes(const struct geometry *geometry, const uint8_t *slot)
{
    uint32_t used = used_bytes(geometry, (const void *)slot);
    return min_u64(used == BASE_BYTES ? geometry->inode_bytes : used,
                   sizeof(struct ext2_inode_large));
}

void inode_slot_expand(const struct geometry *geometry, uint8_t *slot, uint16_t extra_bytes)
{
    size_t kept = max_u64(used_bytes(geometry, (void *)slot), known_bytes(geometry, slot));
    memset(slot + kept, 0, geometry->inode_bytes - kept);
    ((struct ext2_inode_large *)slot)->i_extra_isize = extra_bytes;
}

void inode_slot_clear(const struct geometry *geometry, uint8_t *slot, struct timespec created)
{
    struct ext2_inode_large raw = {.i_extra_isize = geometry->wanted_extra_bytes};
    encode_time(created, &raw.i_crtime, &raw.i_crtime_extra);
    memset(slot, 0, geometry->inode_bytes);
    memcpy(slot, &raw, known_bytes(geometry, (uint8_t *)&raw));
}

struct timespec inode_slot_birth(const struct geometry *geometry, const uint8_t *slot)
{
    struct ext2_inode_large raw = {0};
    size_t bytes = known_bytes(geometry, slot);
    if (bytes <= FIELD_AT(i_crtime))
        return (struct timespec){.tv_nsec = UTIME_OMIT};
    memcpy(&raw, slot, bytes);
    return decode_time(raw.i_crtime, raw.i_crtime_extra);
}

static bool is_known_type(mode_t mode)
{
    return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISCHR(mode) || S_ISBLK(mode) ||
           S_ISFIFO(mode) || S_ISSOCK(mode);
}

const char *inode_record_decode(const struct geometry *geometry, const uint8_t *slot,
                                struct inode_record *record)
{
    struct ext2_inode_large raw = {0};
    memcpy(&raw, slot, known_bytes(geometry, slot));
    bool is_huge = geometry->has_huge_file;
    uint64_t units = join_halves(raw.i_blocks, is_huge ? raw.osd2.linux2.l_i_blocks_hi : 0);
    bool counts_blocks = is_huge && (raw.i_flags & EXT4_HUGE_FILE_FL);
    *record = (struct inode_record){
        .mode = raw.i_mode,
        .links = raw.i_links_count,
        .extra_bytes = raw.i_extra_isize,
        .uid = raw.i_uid | (uint32_t)raw.osd2.linux2.l_i_uid_high << 16,
        .gid = raw.i_gid | (uint32_t)raw.osd2.linux2.l_i_gid_high << 16,
        .project = geometry->has_projects ? raw.i_projid : 0,
        .flags = raw.i_flags & ~EXT4_HUGE_FILE_FL,
        .generation = raw.i_generation,
        .disk_size = join_halves(
            raw.i_size, S_ISREG(raw.i_mode) || (S_ISDIR(raw.i_mode) && geometry->has_large_dir)
                            ? raw.i_size_high
                            : 0),
        .blocks = counts_blocks ? units : units >> (geometry->block_shift - SECTOR_SHIFT),
        .xattr_pblk = join_halves(raw.i_file_acl,
                                  geometry->has_64bit ? raw.osd2.linux2.l_i_file_acl_high : 0),
        .atime = decode_time(raw.i_atime, raw.i_atime_extra),
        .mtime = decode_time(raw.i_mtime, raw.i_mtime_extra),
        .ctime = decode_time(raw.i_ctime, raw.i_ctime_extra),
        .birth = inode_slot_birth(geometry, slot),
    };
    memcpy(record->root, raw.i_block, sizeof(record->root));

    if (!is_known_type(record->mode))
        return "unknown file type";
    if (record->disk_size > (uint64_t)UINT32_MAX << geometry->block_shift)
        return "impossible size";
    if (record->flags & geometry->foreign_inode_flags)
        return "a flag for a feature that the volume lacks";
    return NULL;
}

void inode_record_encode(const struct geometry *geometry, const struct inode_record *record,
                         uint8_t *slot)
{
    struct ext2_inode_large raw = {0};
    size_t bytes = known_bytes(geometry, slot);
    memcpy(&raw, slot, bytes);
    uint64_t sectors = record->blocks << (geometry->block_shift - SECTOR_SHIFT);
    raw.i_mode = record->mode;
    raw.i_links_count = record->links;
    raw.i_uid = record->uid;
    raw.osd2.linux2.l_i_uid_high = record->uid >> 16;
    raw.i_gid = record->gid;
    raw.osd2.linux2.l_i_gid_high = record->gid >> 16;
    if (geometry->has_projects)
        raw.i_projid = record->project;
    raw.i_flags = record->flags;
    raw.i_generation = record->generation;
    raw.i_size = record->disk_size;
    raw.i_size_high = record->disk_size >> 32;
    raw.i_blocks = sectors;
    raw.osd2.linux2.l_i_blocks_hi = sectors >> 32;
    raw.i_file_acl = record->xattr_pblk;
    raw.osd2.linux2.l_i_file_acl_high = record->xattr_pblk >> 32;
    encode_time(record->atime, &raw.i_atime, &raw.i_atime_extra);
    encode_time(record->mtime, &raw.i_mtime, &raw.i_mtime_extra);
    encode_time(record->ctime, &raw.i_ctime, &raw.i_ctime_extra);
    memcpy(raw.i_block, record->root, sizeof(record->root));
    memcpy(slot, &raw, bytes);
}

/* Small numbers use the first word; the rest use the second, with the minor split around. */
dev_t inode_record_device(const struct inode_record *record)
{
    const uint32_t *words = (const uint32_t *)record->root;
    if (words[0])
        return makedev(words[0] >> 8 & 0xff, words[0] & 0xff);
    return makedev(words[1] >> 8 & 0xfff, (words[1] & 0xff) | (words[1] >> 20) << 8);
}

void inode_record_set_device(struct inode_record *record, dev_t device)
{
    uint32_t *words = (uint32_t *)record->root;
    if (major(device) <= 0xff && minor(device) <= 0xff)
        words[0] = major(device) << 8 | minor(device);
    else
        words[1] = (minor(device) & 0xff) | major(device) << 8 | (minor(device) >> 8) << 20;
}

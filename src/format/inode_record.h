/* An inode's slot in the inode table. Bytes that we do not know are left as they are. */
#pragma once

#include "format/superblock.h"

#include <sys/stat.h>

enum {
    INODE_ROOT_BYTES = 60,
};

struct inode_record {
    uint16_t mode;
    uint16_t links;
    uint16_t extra_bytes; /* i_extra_isize; never encoded */
    uint32_t uid;
    uint32_t gid;
    uint32_t project; /* 0 without the feature */
    uint32_t flags;
    uint32_t generation;
    uint64_t disk_size; /* trails the file's size until its data has blocks */
    uint64_t blocks;    /* filesystem blocks: data, tree and xattr */
    uint64_t xattr_pblk;
    struct timespec atime;
    struct timespec mtime;
    struct timespec ctime;
    struct timespec birth; /* never encoded; as inode_slot_birth() gives it */
    /* The root of the extent tree, a short symlink's target, or a device number. */
    _Alignas(uint32_t) uint8_t root[INODE_ROOT_BYTES];
};

uint32_t inode_checksum_seed(const struct geometry *geometry, uint32_t ino, uint32_t generation);

const char *inode_slot_verify(const struct geometry *geometry, uint32_t ino, const uint8_t *slot);
void inode_slot_seal(const struct geometry *geometry, uint32_t ino, uint8_t *slot);
void inode_slot_clear(const struct geometry *geometry, uint8_t *slot, struct timespec created);
/* Gives the extra fields more of the slot, and clears the xattrs that followed them. */
void inode_slot_expand(const struct geometry *geometry, uint8_t *slot, uint16_t extra_bytes);
/* When the inode was made. tv_nsec is UTIME_OMIT if the slot is too small to say. */
struct timespec inode_slot_birth(const struct geometry *geometry, const uint8_t *slot);
/* The space for xattrs at the end of the slot; 0 bytes if there is none. */
uint8_t *inode_slot_spare(const struct geometry *geometry, uint8_t *slot, size_t *bytes);

const char *inode_record_decode(const struct geometry *geometry, const uint8_t *slot,
                                struct inode_record *record);
void inode_record_encode(const struct geometry *geometry, const struct inode_record *record,
                         uint8_t *slot);

bool inode_record_has_project(const struct inode_record *record);

/* The nearest time that an inode with so many bytes of extra fields can hold. */
struct timespec inode_time_clamp(uint16_t extra_bytes, struct timespec time);

dev_t inode_record_device(const struct inode_record *record);
void inode_record_set_device(struct inode_record *record, dev_t device);

/*
 * Linux's fast commits: tagged records at the end of the journal, which say what the transaction
 * after the last whole one has done so far. Each ends in a tail that fills its block.
 */
#pragma once

#include "format/dir_leaf.h"
#include "format/extent_node.h"

enum fast_commit_tag {
    FAST_ADD_RANGE = 1,
    FAST_DELETE_RANGE = 2,
    FAST_CREATE = 3,
    FAST_LINK = 4,
    FAST_UNLINK = 5,
    FAST_INODE = 6,
    FAST_PADDING = 7,
    FAST_TAIL = 8,
    FAST_HEAD = 9,
};

struct fast_commit_record {
    enum fast_commit_tag tag;
    uint32_t ino;        /* 0 for the last three tags */
    struct extent range; /* a hole, if it is deleted */
    uint32_t parent_ino;
    struct name name;
    const uint8_t *slot; /* the start of the inode's slot; its map is of no use */
    size_t slot_bytes;
};

/* Set `sequence`, and zero the rest. */
struct fast_commit_scan {
    uint32_t sequence;
    uint32_t sum;
    size_t blocks;
    size_t whole_blocks; /* those up to the last good tail */
};

/* Takes the blocks in their order. False once none that follows can count. */
bool fast_commit_scan_block(struct fast_commit_scan *scan, const uint8_t *block,
                            size_t block_bytes);

/* The records point into `blocks`, which a scan has found whole. Free them either way. */
const char *fast_commit_records_decode(const uint8_t *blocks, size_t block_count,
                                       size_t block_bytes, struct fast_commit_record **records,
                                       size_t *count);

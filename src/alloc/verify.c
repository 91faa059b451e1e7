/*
 * Verifying metadata before it is logged, so that a bug or a stray write in memory stops here and
 * not at the next mount. These are the verifiers that reading uses, less what needs the block's
 * owner: a file's checksum seed, and whether a directory is encrypted.
 */
#include "alloc/bitmaps.h"
#include "format/htree_node.h"
#include "format/xattr_area.h"

const char *indirect_pointers_verify(const struct volume *volume, const uint32_t *pointers,
                                     size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (pointers[i] != 0 && !blocks_are_ordinary(volume, pointers[i], 1))
            return "a block lies outside the volume, or on its metadata";
    return NULL;
}

static const char *verify_superblock(const struct ext2_super_block *super)
{
    if (!superblock_has_magic(super))
        return "bad magic number";
    return superblock_checksum_ok(super) ? NULL : BAD_CHECKSUM;
}

static const char *problem_of(struct volume *volume, const struct page *buffer)
{
    const struct geometry *geometry = &volume->geometry;
    struct block_format format = {.block_bytes = geometry->block_bytes,
                                  .has_checksums = geometry->has_checksums,
                                  .skips_checksum = true,
                                  .has_encrypted_names = true};
    enum block_kind kind = buffer->kind >> 32;
    uint32_t owner = (uint32_t)buffer->kind;
    switch (kind) {
    case KIND_SUPERBLOCK:
        return verify_superblock(volume->super);
    case KIND_BLOCK_BITMAP:
        return group_verify_change(volume, owner, BITMAP_OF_BLOCKS, buffer);
    case KIND_INODE_BITMAP:
        return group_verify_change(volume, owner, BITMAP_OF_INODES, buffer);
    case KIND_EXTENT_NODE:
        return extent_node_verify((const extent_node *)buffer->data, format.block_bytes);
    case KIND_INDIRECT:
    case KIND_DOUBLE_INDIRECT:
    case KIND_TRIPLE_INDIRECT:
        return indirect_pointers_verify(volume, (const uint32_t *)buffer->data,
                                        format.block_bytes / sizeof(uint32_t));
    case KIND_DIR_LEAF:
        return dir_leaf_verify(&format, buffer->data);
    case KIND_HTREE_ROOT:
    case KIND_HTREE_NODE:
        return htree_verify(&format, buffer->data, kind == KIND_HTREE_ROOT);
    case KIND_XATTRS:
        return xattr_block_verify(geometry, buffer->index, buffer->data);
    /* A descriptor is verified with its group's bitmap, and an inode by inode_store(). */
    case KIND_DESCRIPTORS:
    case KIND_INODE_TABLE:
    /* Any bytes will do, or we only ever clear them. */
    case KIND_SYMLINK:
    case KIND_XATTR_VALUE:
    case KIND_ORPHAN_FILE:
    case KIND_QUOTA:
        break;
    }
    return NULL;
}

bool volume_verify_outgoing(struct volume *volume, const struct page *buffer)
{
    const char *problem = problem_of(volume, buffer);
    if (problem)
        volume_block_damaged(volume, buffer->index, buffer->kind, problem);
    return !problem;
}

#include "file/state.h"

#include "file/range_lock.h"
#include "file/uncached_writes.h"

void file_table_init(struct file_table *files, struct volume *volume, size_t object_bytes)
{
    inode_table_init(&files->inodes, volume, object_bytes);
    files->range_shards = range_shards_create();
    files->uncached_writes = uncached_writes_create();
}

void file_table_destroy(struct file_table *files)
{
    inode_table_destroy(&files->inodes);
    free(files->range_shards);
    files->range_shards = NULL;
    free(files->uncached_writes);
    files->uncached_writes = NULL;
}

void file_release_space(struct inode *inode, struct reservation reserved)
{
    uint64_t blocks = (uint64_t)reserved.data_blocks << inode->volume->geometry.cluster_shift;
    as_file(inode)->delayed_blocks -= blocks;
    quota_give_back(inode->map.payers, (struct quota_usage){.blocks = blocks});
    space_unreserve(inode->volume, reserved);
}

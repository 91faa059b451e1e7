/*
 * Quotas. The quota files follow the inode table: whatever changes an inode's slot changes their
 * usage by as much, under the same handle. Limits are enforced apart from that, in memory; see
 * alloc/quota_limits.h. Each call does nothing on a volume without the feature.
 */
#pragma once

#include "inode/inode.h"

/*
 * `enforced_kinds` has a bit for each quota_kind. With any, call it before loading a file's inode.
 * Does nothing if the quota is open already.
 */
int quota_open(struct inode_table *table, unsigned enforced_kinds);
void quota_close(struct inode_table *table);

/* With no handle: makes the entries that an inode with these ids will need. */
int quota_prepare(struct inode_table *table, const struct inode_record *record);
/* As inode_create(), or -EDQUOT. */
int inode_create_within_quota(struct handle *handle, struct inode *dir,
                              const struct inode_record *record, enum space_class space_class,
                              struct inode **inode);
/*
 * With the inode locked exclusively and no handle, before its ids become those of `wanted`. Storing
 * it then takes QUOTA_CREDITS more. If the ids stay after all, transfer it back.
 */
int quota_transfer(struct inode *inode, const struct inode_record *wanted, uint64_t delayed_blocks,
                   enum space_class space_class);

/* Between the files of this folder. */
/* As an inode is loaded. */
int quota_find_payers(struct inode *inode);
/* What a slot showed before a change, and after it. A mode of 0 is no file. */
int quota_follow_slot(struct handle *handle, struct inode *inode, const struct inode_record *before,
                      const struct inode_record *after);
/* An xattr's value in an inode of its own counts as one of its owner's inodes. */
int quota_count_value(struct handle *handle, struct inode *owner, int change);

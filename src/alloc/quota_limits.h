/*
 * Enforcing quotas, in memory. An *account* is the usage of one user, group or project, with what
 * has only been promised so far. An inode's *payers* are the accounts that it counts against.
 *
 * Each call takes NULL for an inode without payers, and none suspends.
 */
#pragma once

#include "alloc/space.h"
#include "format/quota.h"

/* A block of each quota file. */
#define QUOTA_CREDITS QUOTA_KINDS

struct quota_usage {
    uint64_t blocks;
    uint64_t inodes;
};

struct quota_meter {
    const struct volume *volume; /* for its clock */
    uint64_t used;
    uint64_t hard_limit; /* UINT64_MAX for none */
    uint64_t soft_limit;
    uint64_t grace_s;
    uint64_t grace_ends; /* 0 while within the soft limit */
};

struct quota_account {
    struct quota_meter blocks;
    struct quota_meter inodes;
};

struct quota_payers {
    pthread_mutex_t *mutex;                      /* of all accounts; a leaf */
    struct quota_account *accounts[QUOTA_KINDS]; /* NULL for a kind that is not enforced */
};

/* -EDQUOT if that would break a limit that holds for the class. */
int quota_take(struct quota_payers *payers, struct quota_usage usage, enum space_class space_class);
/* As many of the blocks as the limits allow, in multiples of `unit`. */
uint64_t quota_take_blocks(struct quota_payers *payers, uint64_t wanted, uint32_t unit,
                           enum space_class space_class);
void quota_give_back(struct quota_payers *payers, struct quota_usage usage);
/* Only the accounts that differ are checked. */
int quota_move(struct quota_payers *from, struct quota_payers *to, struct quota_usage usage,
               enum space_class space_class);

#include "inode/quota.h"

#include "base/lists.h"
#include "inode/quota_file.h"
#include "inode/xattr.h"

struct ids {
    uint32_t of[QUOTA_KINDS];
};

/* These stay until the unmount: one for each id, and for each set of ids, that was seen. */
struct known_account {
    RB_ENTRY(known_account) node;
    uint64_t key; /* the id, and above it the kind */
    struct quota_account account;
};

struct known_payers {
    RB_ENTRY(known_payers) node;
    struct ids ids;
    struct quota_payers payers;
};

struct quota {
    struct fiber_lock lock; /* for the files' contents, and the trees */
    struct quota_file files[QUOTA_KINDS];
    unsigned enforced_kinds;
    pthread_mutex_t accounts_mutex;
    RB_HEAD(known_accounts, known_account) accounts;
    RB_HEAD(payer_sets, known_payers) payer_sets;
};

static int compare_accounts(const struct known_account *a, const struct known_account *b)
{
    return compare_u64(a->key, b->key);
}

static int compare_payers(const struct known_payers *a, const struct known_payers *b)
{
    return memcmp(&a->ids, &b->ids, sizeof(a->ids));
}

RB_DEFINE(known_accounts, known_account, node, compare_accounts)
RB_DEFINE(payer_sets, known_payers, node, compare_payers)

int quota_open(struct inode_table *table, unsigned enforced_kinds)
{
    if (table->quota || !table->volume->geometry.has_quota)
        return 0;
    struct quota *quota = must_zalloc(sizeof(*quota));
    quota->enforced_kinds = enforced_kinds;
    int err = 0;
    for (int kind = 0; !err && kind < QUOTA_KINDS; kind++)
        err = quota_file_open(table, kind, &quota->files[kind]);
    table->quota = quota;
    if (err)
        quota_close(table);
    return err;
}

void quota_close(struct inode_table *table)
{
    struct quota *quota = table->quota;
    if (!quota)
        return;
    table->quota = NULL;
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        quota_file_close(&quota->files[kind]);
    struct known_account *account;
    struct known_account *next_account;
    RB_FOREACH_SAFE (account, known_accounts, &quota->accounts, next_account) {
        RB_REMOVE(known_accounts, &quota->accounts, account);
        free(account);
    }
    struct known_payers *payers;
    struct known_payers *next_payers;
    RB_FOREACH_SAFE (payers, payer_sets, &quota->payer_sets, next_payers) {
        RB_REMOVE(payer_sets, &quota->payer_sets, payers);
        free(payers);
    }
    free(quota);
}

static struct ids ids_of(const struct inode_table *table, const struct inode_record *record)
{
    return (struct ids){{inode_storable_id(table, record->uid),
                         inode_storable_id(table, record->gid), record->project}};
}

/* The volume's own files belong to nobody, and a value inode counts with its owners. */
static bool is_counted(const struct inode *inode)
{
    return inode->table->quota && !has_flags(inode, EXT4_EA_INODE_FL) &&
           !inode_is_reserved(&inode->volume->geometry, inode->ino);
}

static int add_if_missing(struct quota *quota, struct quota_file *file, uint32_t id)
{
    struct inode *inode = file->inode;
    struct quota_spot spot;
    struct handle handle;
    inode_lock(inode);
    int err = journal_start(inode->volume->journal, QUOTA_ADD_CREDITS, &handle);
    if (!err) {
        lock_exclusive(&quota->lock, RANK_QUOTA);
        err = quota_file_find(file, id, &spot);
        if (!err && !spot.entry)
            err = quota_file_add(&handle, file, id);
        unlock(&quota->lock, RANK_QUOTA);
        page_put(inode->volume->cache, spot.buffer);
        err = inode_store_and_stop(&handle, inode, err);
    }
    inode_unlock(inode);
    return err;
}

int quota_prepare(struct inode_table *table, const struct inode_record *record)
{
    struct quota *quota = table->quota;
    struct ids ids = ids_of(table, record);
    int err = 0;
    for (int kind = 0; quota && !err && kind < QUOTA_KINDS; kind++) {
        struct quota_file *file = &quota->files[kind];
        if (!file->inode)
            continue;
        struct quota_spot spot;
        lock_shared(&quota->lock, RANK_QUOTA);
        err = quota_file_find(file, ids.of[kind], &spot);
        unlock(&quota->lock, RANK_QUOTA);
        page_put(table->volume->cache, spot.buffer);
        if (!err && !spot.entry)
            err = add_if_missing(quota, file, ids.of[kind]);
    }
    return err;
}

/* Usage: the files. */

struct usage_change {
    int64_t bytes;
    int64_t inodes;
};

/* The usage may be too low already, if a tool that keeps no quota has written to the volume. */
static void change_count(uint64_t *used, int64_t change, uint64_t soft_limit, uint64_t *grace_ends,
                         uint32_t grace_s, int64_t now_s)
{
    *used = change < 0 && (uint64_t)-change > *used ? 0 : *used + change;
    if (soft_limit == 0 || *used <= soft_limit)
        *grace_ends = 0;
    else if (!*grace_ends && grace_s && change > 0)
        *grace_ends = now_s + grace_s;
}

static int change_entry(struct handle *handle, struct quota *quota, enum quota_kind kind,
                        uint32_t id, struct usage_change change)
{
    struct quota_file *file = &quota->files[kind];
    if (!file->inode || (change.bytes == 0 && change.inodes == 0))
        return 0;
    /* As in Linux, only a limit that is enforced begins a period of grace. */
    bool is_enforced = quota->enforced_kinds >> kind & 1;
    struct quota_spot spot;
    lock_exclusive(&quota->lock, RANK_QUOTA);
    int err = quota_file_find(file, id, &spot);
    struct quota_entry *entry = spot.entry;
    if (entry) {
        int64_t now_s = volume_clock(file->inode->volume).tv_sec;
        change_count(&entry->bytes, change.bytes, entry->soft_limit_kib * KIB,
                     &entry->space_grace_ends, is_enforced ? file->header->space_grace_s : 0,
                     now_s);
        change_count(&entry->inodes, change.inodes, entry->inode_soft_limit,
                     &entry->inode_grace_ends, is_enforced ? file->header->inode_grace_s : 0,
                     now_s);
        quota_entry_keep_in_use(entry);
        journal_dirty(handle, spot.buffer);
    }
    unlock(&quota->lock, RANK_QUOTA);
    page_put(file->inode->volume->cache, spot.buffer);
    return err;
}

static struct usage_change usage_of(const struct inode *inode, const struct inode_record *record,
                                    uint64_t values, int sign)
{
    if (record->mode == 0)
        return (struct usage_change){0};
    uint64_t bytes = record->blocks << inode->volume->geometry.block_shift & INT64_MAX;
    return (struct usage_change){sign * (int64_t)bytes, sign * (int64_t)(1 + values)};
}

int quota_follow_slot(struct handle *handle, struct inode *inode, const struct inode_record *before,
                      const struct inode_record *after)
{
    if (!is_counted(inode))
        return 0;
    struct quota *quota = inode->table->quota;
    struct ids old_ids = ids_of(inode->table, before->mode ? before : after);
    struct ids new_ids = ids_of(inode->table, after->mode ? after : before);
    bool is_steady = before->mode && memcmp(&old_ids, &new_ids, sizeof(old_ids)) == 0;
    uint64_t values = 0;
    int err = is_steady ? 0 : xattr_count_value_inodes(inode, &values);
    struct usage_change less = usage_of(inode, before, values, -1);
    struct usage_change more = usage_of(inode, after, values, 1);
    struct usage_change net = {less.bytes + more.bytes, less.inodes + more.inodes};
    for (int kind = 0; !err && kind < QUOTA_KINDS; kind++) {
        bool moves = old_ids.of[kind] != new_ids.of[kind];
        err = change_entry(handle, quota, kind, old_ids.of[kind], moves ? less : net);
        if (!err && moves)
            err = change_entry(handle, quota, kind, new_ids.of[kind], more);
    }
    if (!after->mode)
        quota_give_back(inode->map.payers, (struct quota_usage){inode->record.blocks, 1});
    return err;
}

int quota_count_value(struct handle *handle, struct inode *owner, int change)
{
    struct inode_record stored = {0};
    int err = is_counted(owner) ? inode_read_slot(owner, &stored) : 0;
    struct ids ids = ids_of(owner->table, &stored);
    /* A new inode's values are counted when it is first stored. */
    for (int kind = 0; !err && stored.mode && kind < QUOTA_KINDS; kind++)
        err = change_entry(handle, owner->table->quota, kind, ids.of[kind],
                           (struct usage_change){0, change});
    return err;
}

/* Limits: the accounts. Each is read before any inode that counts against it can change. */

static uint64_t limit_in_units(uint64_t limit, unsigned shift)
{
    return limit ? limit >> shift : UINT64_MAX;
}

static struct quota_account account_from(const struct quota_file *file,
                                         const struct quota_entry *entry)
{
    uint32_t block_shift = file->inode->volume->geometry.block_shift;
    unsigned kib_shift = block_shift - EXT2_MIN_BLOCK_LOG_SIZE;
    struct quota_account account = {
        {file->inode->volume, entry->bytes >> block_shift,
         limit_in_units(entry->hard_limit_kib, kib_shift),
         limit_in_units(entry->soft_limit_kib, kib_shift), file->header->space_grace_s,
         entry->space_grace_ends},
        {file->inode->volume, entry->inodes, limit_in_units(entry->inode_hard_limit, 0),
         limit_in_units(entry->inode_soft_limit, 0), file->header->inode_grace_s,
         entry->inode_grace_ends},
    };
    if (account.blocks.used <= account.blocks.soft_limit)
        account.blocks.grace_ends = 0;
    if (account.inodes.used <= account.inodes.soft_limit)
        account.inodes.grace_ends = 0;
    return account;
}

static int find_account(struct quota *quota, enum quota_kind kind, uint32_t id,
                        struct quota_account **account)
{
    struct known_account key = {.key = join_halves(id, kind)};
    struct known_account *known = RB_FIND(known_accounts, &quota->accounts, &key);
    if (!known) {
        struct quota_file *file = &quota->files[kind];
        struct quota_spot spot;
        int err = quota_file_find(file, id, &spot);
        if (err)
            return err;
        key.account = account_from(file, spot.entry ? spot.entry : &(struct quota_entry){0});
        page_put(file->inode->volume->cache, spot.buffer);
        known = memcpy(must_alloc(sizeof(key)), &key, sizeof(key));
        RB_INSERT(known_accounts, &quota->accounts, known);
    }
    *account = &known->account;
    return 0;
}

static int find_payers(struct inode_table *table, const struct inode_record *record,
                       struct quota_payers **payers)
{
    struct quota *quota = table->quota;
    *payers = NULL;
    if (!quota || !quota->enforced_kinds)
        return 0;
    struct known_payers key = {.ids = ids_of(table, record),
                               .payers.mutex = &quota->accounts_mutex};
    lock_exclusive(&quota->lock, RANK_QUOTA);
    struct known_payers *known = RB_FIND(payer_sets, &quota->payer_sets, &key);
    int err = 0;
    for (int kind = 0; !known && !err && kind < QUOTA_KINDS; kind++)
        if ((quota->enforced_kinds >> kind & 1) && quota->files[kind].inode)
            err = find_account(quota, kind, key.ids.of[kind], &key.payers.accounts[kind]);
    if (!known && !err) {
        known = memcpy(must_alloc(sizeof(key)), &key, sizeof(key));
        RB_INSERT(payer_sets, &quota->payer_sets, known);
    }
    unlock(&quota->lock, RANK_QUOTA);
    if (!err)
        *payers = &known->payers;
    return err;
}

int quota_find_payers(struct inode *inode)
{
    return is_counted(inode) ? find_payers(inode->table, &inode->record, &inode->map.payers) : 0;
}

int inode_create_within_quota(struct handle *handle, struct inode *dir,
                              const struct inode_record *record, enum space_class space_class,
                              struct inode **inode)
{
    struct quota_payers *payers;
    struct quota_usage one = {.inodes = 1};
    int err = find_payers(dir->table, record, &payers);
    if (!err)
        err = quota_take(payers, one, space_class);
    if (err)
        return err;
    err = inode_create(handle, dir->table, dir->ino, record, inode);
    if (err)
        quota_give_back(payers, one);
    else
        (*inode)->map.payers = payers;
    return err;
}

int quota_transfer(struct inode *inode, const struct inode_record *wanted, uint64_t delayed_blocks,
                   enum space_class space_class)
{
    if (!is_counted(inode))
        return 0;
    struct quota_payers *payers;
    uint64_t values;
    int err = quota_prepare(inode->table, wanted);
    if (!err)
        err = find_payers(inode->table, wanted, &payers);
    if (!err)
        err = xattr_count_value_inodes(inode, &values);
    if (!err)
        err = quota_move(inode->map.payers, payers,
                         (struct quota_usage){inode->record.blocks + delayed_blocks, 1 + values},
                         space_class);
    if (!err)
        inode->map.payers = payers;
    return err;
}

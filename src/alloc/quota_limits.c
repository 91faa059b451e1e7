#include "alloc/quota_limits.h"

static uint64_t room_in(const struct quota_meter *meter)
{
    bool is_out_of_grace =
        meter->grace_ends && (uint64_t)volume_clock(meter->volume).tv_sec >= meter->grace_ends;
    uint64_t limit = min_u64(meter->hard_limit, is_out_of_grace ? meter->soft_limit : UINT64_MAX);
    return limit - min_u64(limit, meter->used);
}

static void raise_meter(struct quota_meter *meter, uint64_t amount)
{
    meter->used += amount;
    if (meter->used > meter->soft_limit && !meter->grace_ends)
        meter->grace_ends = volume_clock(meter->volume).tv_sec + meter->grace_s;
}

static void lower_meter(struct quota_meter *meter, uint64_t amount)
{
    meter->used -= min_u64(meter->used, amount);
    if (meter->used <= meter->soft_limit)
        meter->grace_ends = 0;
}

/* These three need the mutex. */

static struct quota_usage room_of(const struct quota_payers *payers, enum space_class space_class)
{
    struct quota_usage room = {UINT64_MAX, UINT64_MAX};
    for (int kind = 0; kind < QUOTA_KINDS && space_class < SPACE_ROOT; kind++) {
        const struct quota_account *account = payers->accounts[kind];
        if (account)
            room = (struct quota_usage){min_u64(room.blocks, room_in(&account->blocks)),
                                        min_u64(room.inodes, room_in(&account->inodes))};
    }
    return room;
}

static void change_all(const struct quota_payers *payers, struct quota_usage usage,
                       void (*change)(struct quota_meter *meter, uint64_t amount))
{
    for (int kind = 0; kind < QUOTA_KINDS; kind++) {
        if (payers->accounts[kind]) {
            change(&payers->accounts[kind]->blocks, usage.blocks);
            change(&payers->accounts[kind]->inodes, usage.inodes);
        }
    }
}

static int take_locked(const struct quota_payers *payers, struct quota_usage usage,
                       enum space_class space_class)
{
    struct quota_usage room = room_of(payers, space_class);
    if (usage.blocks > room.blocks || usage.inodes > room.inodes)
        return -EDQUOT;
    change_all(payers, usage, raise_meter);
    return 0;
}

int quota_take(struct quota_payers *payers, struct quota_usage usage, enum space_class space_class)
{
    if (!payers)
        return 0;
    pthread_mutex_lock(payers->mutex);
    int err = take_locked(payers, usage, space_class);
    pthread_mutex_unlock(payers->mutex);
    return err;
}

uint64_t quota_take_blocks(struct quota_payers *payers, uint64_t wanted, uint32_t unit,
                           enum space_class space_class)
{
    if (!payers)
        return wanted;
    pthread_mutex_lock(payers->mutex);
    uint64_t blocks = min_u64(wanted, room_of(payers, space_class).blocks / unit * unit);
    change_all(payers, (struct quota_usage){.blocks = blocks}, raise_meter);
    pthread_mutex_unlock(payers->mutex);
    return blocks;
}

void quota_give_back(struct quota_payers *payers, struct quota_usage usage)
{
    if (!payers)
        return;
    pthread_mutex_lock(payers->mutex);
    change_all(payers, usage, lower_meter);
    pthread_mutex_unlock(payers->mutex);
}

int quota_move(struct quota_payers *from, struct quota_payers *to, struct quota_usage usage,
               enum space_class space_class)
{
    if (!from || !to)
        return 0;
    struct quota_payers leaving = *from;
    struct quota_payers joining = *to;
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        if (leaving.accounts[kind] == joining.accounts[kind])
            leaving.accounts[kind] = joining.accounts[kind] = NULL;
    pthread_mutex_lock(to->mutex);
    int err = take_locked(&joining, usage, space_class);
    if (!err)
        change_all(&leaving, usage, lower_meter);
    pthread_mutex_unlock(to->mutex);
    return err;
}

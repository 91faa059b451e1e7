#include "image_mark.h"

#include <sys/syscall.h>
#include <unistd.h>

enum {
    MARK_TRIES = 8
};

static bool know_thread(struct image_mark *mark)
{
    if (mark->thread == 0) {
        mark->thread = gettid();
        syscall(SYS_get_robust_list, 0, &mark->robust_list, &(size_t){0});
    }
    return mark->robust_list != NULL;
}

static void set_pending(const struct image_mark *mark, struct robust_list *pending)
{
    atomic_signal_fence(memory_order_seq_cst);
    mark->robust_list->list_op_pending = pending;
    atomic_signal_fence(memory_order_seq_cst);
}

static bool take_word(struct image_mark *mark, _Atomic uint32_t *word)
{
    mark->word = word;
    set_pending(mark, (struct robust_list *)((char *)word - mark->robust_list->futex_offset));
    return atomic_compare_exchange_strong(word, &(uint32_t){0}, mark->thread);
}

static void restore(const struct image_mark *mark)
{
    set_pending(mark, mark->former_pending);
    mount_release();
}

int image_mark_set(struct image_mark *mark, const struct mount *mount)
{
    if (!know_thread(mark))
        return -EOPNOTSUPP;
    /* Or the mark could not be cleared. */
    if (!mount_retain(mount))
        return -EAGAIN;
    /* We may be in a signal handler that has interrupted the C library. */
    mark->former_pending = mark->robust_list->list_op_pending;
    for (unsigned i = 0; i < MARK_TRIES; i++)
        if (take_word(mark, &mount->notes->marks.threads[(mark->thread + i) % LANE_MARKS]))
            return 0;
    restore(mark);
    return -EAGAIN;
}

void image_mark_clear(struct image_mark *mark)
{
    *mark->word = 0;
    restore(mark);
}

/* This process's lanes: one for each of its threads that is reading at the same time. */
#include "client.h"
#include "sched/spin.h"

#include <sched.h>
#include <sys/mman.h>

#define SPIN_NS (300 * NS_PER_US)
/* After this the daemon may be stopped or dead, and the ordinary call knows which. */
#define PATIENCE_NS (200 * NS_PER_MS)

enum {
    MAX_OWN_LANES = 32
};

struct own_lane {
    CACHE_ALIGNED atomic_bool is_claimed;
    _Atomic uint64_t daemon; /* 0 if there is no lane here */
    uint64_t device;         /* which the kernel vouches for: any FUSE server could claim an id */
    struct lane *lane;
    bool is_lost;
};

PER_THREAD unsigned favourite;
PER_THREAD struct spin_governor governor;

static void drop(struct own_lane *own)
{
    munmap(own->lane, sizeof(*own->lane));
    own->daemon = own->device = 0;
    own->is_lost = false;
}

/* Claims a lane that its daemon has not closed; or, given zeros, a free place. */
static struct own_lane *claim_of(struct own_lane *lanes, uint64_t daemon, uint64_t device)
{
    for (unsigned i = 0; i < MAX_OWN_LANES; i++) {
        struct own_lane *own = &lanes[(favourite + i) % MAX_OWN_LANES];
        if ((daemon && own->daemon != daemon) || own->is_claimed ||
            atomic_exchange(&own->is_claimed, true))
            continue;
        if (own->daemon && own->lane->state == LANE_CLOSED)
            drop(own);
        if (own->daemon == daemon && own->device == device) {
            favourite = own - lanes;
            return own;
        }
        own->is_claimed = false;
    }
    return NULL;
}

static struct own_lane *claim_new(struct own_lane *lanes, int fd, const struct known_file *file)
{
    struct own_lane *own = claim_of(lanes, 0, 0);
    if (!own)
        return NULL;
    own->lane = lane_join(fd, &file->identity);
    if (!own->lane) {
        own->is_claimed = false;
        return NULL;
    }
    own->device = file->identity.device;
    own->daemon = file->token.daemon;
    return own;
}

struct own_lane *lane_claim(int fd, const struct known_file *file, bool *is_refused)
{
    static void *_Atomic place;
    struct own_lane *lanes = process_memory(&place, MAX_OWN_LANES * sizeof(*lanes));
    struct own_lane *own =
        lanes ? claim_of(lanes, file->token.daemon, file->identity.device) : NULL;
    if (lanes && !own)
        own = claim_new(lanes, fd, file);
    *is_refused = !own;
    if (!own || own->lane->is_watched)
        return own;
    own->lane->wants_watching = true;
    lane_release(own);
    return NULL;
}

bool lane_ask(struct own_lane *own, const struct lane_token *token, uint64_t offset, size_t bytes)
{
    struct lane *lane = own->lane;
    atomic_store_explicit(&lane->token_number, token->number, memory_order_relaxed);
    atomic_store_explicit(&lane->token_secret, token->secret, memory_order_relaxed);
    atomic_store_explicit(&lane->offset, offset, memory_order_relaxed);
    atomic_store_explicit(&lane->bytes, bytes, memory_order_relaxed);
    own->is_lost = atomic_exchange(&lane->state, LANE_ASKED) == LANE_CLOSED;
    if (own->is_lost)
        return false;
    if (lane->is_watched ||
        !atomic_compare_exchange_strong(&lane->state, &(uint32_t){LANE_ASKED}, LANE_IDLE))
        return true;
    lane->wants_watching = true;
    return false;
}

static bool is_answer(uint32_t state)
{
    return state >= LANE_DELIVERED;
}

static void spin_for_answer(const struct lane *lane)
{
    uint64_t now_ns = monotonic_ns();
    uint64_t deadline_ns = now_ns + SPIN_NS;
    while (!is_answer(lane->state) && now_ns < deadline_ns && spin_is_allowed(&governor, now_ns)) {
        sched_yield();
        uint64_t began_ns = now_ns;
        now_ns = monotonic_ns();
        spin_note_yield(&governor, began_ns, now_ns);
    }
}

static void sleep_for_answer(struct lane *lane)
{
    const struct timespec patience = {0, PATIENCE_NS};
    lane->client_sleeps = true;
    uint32_t seen;
    while (!is_answer(seen = lane->state) && (lane_futex(lane, FUTEX_WAIT, seen, &patience) == 0 ||
                                              errno == EAGAIN || errno == EINTR))
        continue;
    lane->client_sleeps = false;
}

enum lane_state lane_await(struct own_lane *own, const struct lane **answered)
{
    spin_for_answer(own->lane);
    if (!is_answer(own->lane->state))
        sleep_for_answer(own->lane);
    *answered = own->lane;
    uint32_t state = own->lane->state;
    /* A late answer must not pass for the next request's. */
    own->is_lost = !is_answer(state) || state >= LANE_CLOSED;
    return own->is_lost ? LANE_CLOSED : state;
}

void lane_release(struct own_lane *own)
{
    if (own->is_lost)
        drop(own);
    own->is_claimed = false;
}

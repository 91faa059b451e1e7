/*
 * What the daemon and the fast lane's library share. docs/fast-lane.md has the whole story.
 *
 * There are two System V segments, since those need no descriptor and cannot be resized. The daemon
 * alone writes the *maps*. The clients write the *notes*, in which a wrong value costs only time.
 */
#pragma once

#include "base/shared_types.h"
#include "lbio_uring/transfer.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    LANE_FILES = 8192,
    LANE_RUNS = 512 * 1024,
    LANE_FUTEXES = 2000,
    LANE_MARKS = 2048,
    LANE_COUNT_SHARDS = 64,
    LANE_HISTORY_FILES = 16384,
    LANE_HISTORY_STRETCHES = 128 * 1024,
};

/* What a segment says is acted on with the reader's rights, so it must be root's or their own. */
static inline bool lane_segment_is_trusted(const struct shmid_ds *status, size_t bytes)
{
    return status->shm_segsz == bytes &&
           (status->shm_perm.cuid == 0 || status->shm_perm.cuid == geteuid());
}

/* From LANE_GET_TICKET. Any FUSE server can give one, so it counts only if the maps agree. */
struct lane_ticket {
    int32_t maps_id;
    uint32_t slot;
    uint64_t generation;
    uint64_t mount_serial;
};

/* On a regular file. A change to anything in this header needs a new number. */
#define LANE_GET_TICKET _IOR(0xa5, 0xb4, struct lane_ticket)

/*
 * One file's map. The other fields, its runs and the blocks that they name stay as they are for as
 * long as the generation does.
 */
struct lane_file {
    CACHE_ALIGNED _Atomic uint64_t generation; /* random, and 0 while there is no map */
    uint64_t size;
    uint64_t improves_at_ns; /* from then on a new ticket may cover more */
    uint32_t ino;
    uint32_t block_shift;
    uint32_t first_run;
    uint32_t run_count;
};

/* How to tell that a path still leads to what is mounted. */
struct lane_node {
    uint64_t device; /* that it is, or that an image lies on */
    uint64_t ino;    /* of an image */
    uint32_t type;   /* S_IFMT bits; 0 if there is no such node */
};

struct lane_source {
    uint64_t start_bytes;       /* of the volume, within the image or block device */
    uint64_t drive_start_bytes; /* the same, within the NVMe namespace */
    uint32_t lba_bytes;
    uint32_t nsid;
    bool is_direct;
    bool has_guarded_path; /* only those who may write to a node can put another in its place */
    struct lane_node file; /* the image or block device */
    struct lane_node passthrough; /* if the daemon uses that */
};

enum lane_waiting {
    LANE_MEASURES,
    LANE_SLEEPS,
    LANE_SPINS,
};

/* The mount's switches for the paper's mechanisms. */
struct lane_switches {
    enum lane_waiting waiting;
    bool uses_ring;
    bool preload;
    struct cache_config cache;
};

struct lane_futex {
    _Alignas(void *) _Atomic uint32_t word;
};

/* Moving the waiters from a futex to itself only counts them. */
static inline long lane_futex_waiters(const struct lane_futex *futex)
{
    return syscall(SYS_futex, &futex->word, FUTEX_REQUEUE, 0, (long)INT_MAX, &futex->word);
}

struct lane_maps {
    /*
     * Each has the id of a thread that lives while these maps are kept. At the end Linux clears it
     * and wakes only one waiter, so every ring that holds the device waits on a futex of its own.
     */
    struct lane_futex keeper[LANE_FUTEXES];
    int32_t notes_id;
    uint64_t mount_serial; /* random */
    uint64_t mount_device; /* st_dev of its files */
    struct lane_switches switches;
    struct transfer_limits limits; /* stale ones only fail a command */
    struct lane_source source;
    char file_path[PATH_MAX];
    char passthrough_path[PATH_MAX];
    struct lane_file files[LANE_FILES];
    struct block_run runs[LANE_RUNS];
};

static inline pid_t lane_keeper(const struct lane_maps *maps)
{
    return maps->keeper[0].word & FUTEX_TID_MASK;
}

enum lane_count {
    LANE_READS,
    LANE_READ_BYTES,
    LANE_DECLINED,
    LANE_JOINS,
    LANE_COUNT_KINDS,
};

/* Who has an image open. It outlasts the mount, for the next one to find. */
struct lane_marks {
    struct lane_volume {
        uint64_t device;
        uint64_t ino;
        uint64_t start_bytes;
    } volume;
    /*
     * A thread's id, from before its last look at the ticket until it has closed the image. If it
     * is killed meanwhile, FUTEX_OWNER_DIED until a daemon has seen that.
     */
    _Atomic uint32_t threads[LANE_MARKS];
};

struct lane_notes {
    struct lane_marks marks; /* first */
    struct {
        CACHE_ALIGNED _Atomic uint64_t of[LANE_COUNT_KINDS];
    } counts[LANE_COUNT_SHARDS];
    _Atomic uint32_t next_futex; /* of the keeper's, for a ring to try */
    /* See client/repeats.c. */
    struct lane_history {
        _Atomic uint64_t canary;
        _Atomic uint64_t epoch;
    } histories[LANE_HISTORY_FILES];
    _Atomic uint64_t stretches[LANE_HISTORY_STRETCHES];
};

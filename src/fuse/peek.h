/* Reading a file's pages out of the kernel's cache, dirty or not. It takes no lock there. */
#pragma once

#include "fs/fs.h"
#include "sched/lock.h"

struct server;

struct peeks {
    pthread_mutex_t mutex;
    struct waitq answered;
    LIST_HEAD(, peek) waiting;
    uint64_t count;
};

/* Returns the bytes up to the first page that the kernel lacks, perhaps fewer, or an error. */
ssize_t peek_pages(struct server *server, struct inode *inode, uint64_t offset, void *buffer,
                   size_t bytes);
/* For a NOTIFY_REPLY. */
void peek_take_answer(struct server *server, const uint8_t *message);

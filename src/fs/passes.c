/* Passes: reading an open file by a secret number, for those who bypass the kernel. */
#include "fs/internal.h"

#include <sys/random.h>

static size_t take_number(struct passes *passes)
{
    if (passes->free_count > 0)
        return passes->free_numbers[--passes->free_count];
    passes->files =
        grow_array(passes->files, &passes->capacity, passes->count + 1, sizeof(*passes->files));
    return passes->count++;
}

int fs_issue_pass(struct fs *fs, struct fs_file *file, struct fs_pass *pass, uint32_t *ino)
{
    uint64_t secret;
    if (file->can_write)
        return -EBADF;
    if (getrandom(&secret, sizeof(secret), GRND_NONBLOCK) != sizeof(secret))
        return -EAGAIN;
    struct passes *passes = &fs->passes;
    pthread_mutex_lock(&passes->mutex);
    if (!file->has_pass) {
        file->has_pass = true;
        file->pass = (struct fs_pass){take_number(passes), secret};
        passes->files[file->pass.number] = file;
    }
    *pass = file->pass;
    *ino = file->inode->ino;
    pthread_mutex_unlock(&passes->mutex);
    return 0;
}

void pass_revoke(struct fs *fs, struct fs_file *file)
{
    struct passes *passes = &fs->passes;
    if (!file->has_pass)
        return;
    pthread_mutex_lock(&passes->mutex);
    passes->files[file->pass.number] = NULL;
    passes->free_numbers = grow_array(passes->free_numbers, &passes->free_capacity,
                                      passes->free_count + 1, sizeof(*passes->free_numbers));
    passes->free_numbers[passes->free_count++] = file->pass.number;
    while (file->pass_reads > 0)
        waitq_wait(&passes->read_ended, &passes->mutex, "a read by pass");
    pthread_mutex_unlock(&passes->mutex);
}

struct guarded_sink {
    const struct inode *inode;
    read_sink *sink;
    void *context;
    bool has_writers;
};

/* While there is a writer, the kernel may hold newer bytes than we do. */
static void deliver_unless_written(void *context, const struct iovec *pieces, size_t count)
{
    struct guarded_sink *guarded = context;
    guarded->has_writers = guarded->inode->writers > 0;
    if (!guarded->has_writers)
        guarded->sink(guarded->context, pieces, count);
}

int fs_read_by_pass(struct fs *fs, struct fs_pass pass, uint64_t offset, size_t bytes,
                    read_sink *sink, void *context, uint32_t *ino)
{
    struct passes *passes = &fs->passes;
    pthread_mutex_lock(&passes->mutex);
    struct fs_file *file = pass.number < passes->count ? passes->files[pass.number] : NULL;
    bool is_valid = file && file->pass.secret == pass.secret;
    if (is_valid)
        file->pass_reads++;
    pthread_mutex_unlock(&passes->mutex);
    if (!is_valid)
        return -EBADF;

    *ino = file->inode->ino;
    struct guarded_sink guarded = {file->inode, sink, context, file->inode->writers > 0};
    int err = guarded.has_writers
                  ? 0
                  : fs_read(fs, file, offset, bytes, deliver_unless_written, &guarded);
    pthread_mutex_lock(&passes->mutex);
    if (--file->pass_reads == 0)
        waitq_wake_all(&passes->read_ended);
    pthread_mutex_unlock(&passes->mutex);
    return guarded.has_writers ? -EBUSY : err;
}

void passes_destroy(struct passes *passes)
{
    free(passes->files);
    free(passes->free_numbers);
}

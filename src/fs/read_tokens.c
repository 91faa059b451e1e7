/* Read tokens: reading an open file by a secret number, for those who bypass the kernel. */
#include "fs/internal.h"

#include <sys/random.h>

static size_t take_number(struct tokens *tokens)
{
    if (tokens->free_count > 0)
        return tokens->free_numbers[--tokens->free_count];
    tokens->files =
        grow_array(tokens->files, &tokens->capacity, tokens->count + 1, sizeof(*tokens->files));
    return tokens->count++;
}

int fs_issue_token(struct fs *fs, struct fs_file *file, struct fs_token *token, uint32_t *ino)
{
    uint64_t secret;
    if (file->can_write)
        return -EBADF;
    if (getrandom(&secret, sizeof(secret), GRND_NONBLOCK) != sizeof(secret))
        return -EAGAIN;
    struct tokens *tokens = &fs->tokens;
    pthread_mutex_lock(&tokens->mutex);
    if (!file->has_token) {
        file->has_token = true;
        file->token = (struct fs_token){take_number(tokens), secret};
        tokens->files[file->token.number] = file;
    }
    *token = file->token;
    *ino = file->inode->ino;
    pthread_mutex_unlock(&tokens->mutex);
    return 0;
}

void token_revoke(struct fs *fs, struct fs_file *file)
{
    struct tokens *tokens = &fs->tokens;
    if (!file->has_token)
        return;
    pthread_mutex_lock(&tokens->mutex);
    tokens->files[file->token.number] = NULL;
    tokens->free_numbers = grow_array(tokens->free_numbers, &tokens->free_capacity,
                                      tokens->free_count + 1, sizeof(*tokens->free_numbers));
    tokens->free_numbers[tokens->free_count++] = file->token.number;
    while (file->token_reads > 0)
        waitq_wait(&tokens->read_ended, &tokens->mutex, "a read by token");
    pthread_mutex_unlock(&tokens->mutex);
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
    guarded->has_writers = as_file(guarded->inode)->writers > 0;
    if (!guarded->has_writers)
        guarded->sink(guarded->context, pieces, count);
}

int fs_read_by_token(struct fs *fs, struct fs_token token, uint64_t offset, size_t bytes,
                     read_sink *sink, void *context, uint32_t *ino)
{
    struct tokens *tokens = &fs->tokens;
    pthread_mutex_lock(&tokens->mutex);
    struct fs_file *file = token.number < tokens->count ? tokens->files[token.number] : NULL;
    bool is_valid = file && file->token.secret == token.secret;
    if (is_valid)
        file->token_reads++;
    pthread_mutex_unlock(&tokens->mutex);
    if (!is_valid)
        return -EBADF;

    *ino = file->inode->ino;
    struct guarded_sink guarded = {file->inode, sink, context, as_file(file->inode)->writers > 0};
    int err = guarded.has_writers
                  ? 0
                  : fs_read(fs, file, offset, bytes, deliver_unless_written, &guarded);
    pthread_mutex_lock(&tokens->mutex);
    if (--file->token_reads == 0)
        waitq_wake_all(&tokens->read_ended);
    pthread_mutex_unlock(&tokens->mutex);
    return guarded.has_writers ? -EBUSY : err;
}

void tokens_destroy(struct tokens *tokens)
{
    free(tokens->files);
    free(tokens->free_numbers);
}

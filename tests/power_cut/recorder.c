#define FUSE_USE_VERSION 314

#include "recorder.h"

#include "base/log.h"

#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <unistd.h>

enum {
    FILE_INO = FUSE_ROOT_ID + 1,
    MAX_REQUESTS = 65536,
};

/* At one address in both processes. The rig reads it only while the loop device is idle. */
static struct recording {
    struct request requests[MAX_REQUESTS];
    size_t count;
    uint8_t data[4 * IMAGE_BYTES];
    size_t data_bytes;
} * recording;

static uint8_t *medium;

/* One request is served at a time, so each is done before the next is sent. */
static void record(enum request_kind kind, uint32_t offset, uint32_t bytes, const uint8_t *data)
{
    ASSERT(recording->count < MAX_REQUESTS);
    uint64_t now = 2 * recording->count + 1;
    recording->requests[recording->count++] =
        (struct request){kind, offset, bytes, data, now, now + 1, false};
}

static struct stat attributes_of(fuse_ino_t ino)
{
    mode_t type = ino == FILE_INO ? S_IFREG : S_IFDIR;
    return (struct stat){
        .st_ino = ino, .st_mode = type | 0700, .st_nlink = 1, .st_size = IMAGE_BYTES};
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent UNUSED, const char *name UNUSED)
{
    fuse_reply_entry(request,
                     &(struct fuse_entry_param){.ino = FILE_INO, .attr = attributes_of(FILE_INO)});
}

static void on_getattr(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file UNUSED)
{
    struct stat attributes = attributes_of(ino);
    fuse_reply_attr(request, &attributes, 0);
}

static void on_open(fuse_req_t request, fuse_ino_t ino UNUSED, struct fuse_file_info *file)
{
    /* The rig changes the image behind the kernel's back. */
    file->direct_io = true;
    fuse_reply_open(request, file);
}

static void on_read(fuse_req_t request, fuse_ino_t ino UNUSED, size_t bytes, off_t offset,
                    struct fuse_file_info *file UNUSED)
{
    ASSERT(offset + bytes <= IMAGE_BYTES);
    fuse_reply_buf(request, (const char *)medium + offset, bytes);
}

static void on_write(fuse_req_t request, fuse_ino_t ino UNUSED, const char *data, size_t bytes,
                     off_t offset, struct fuse_file_info *file UNUSED)
{
    ASSERT(offset + bytes <= IMAGE_BYTES);
    ASSERT(recording->data_bytes + bytes <= sizeof(recording->data));
    memcpy(medium + offset, data, bytes);
    record(REQUEST_WRITE, offset, bytes,
           memcpy(recording->data + recording->data_bytes, data, bytes));
    recording->data_bytes += bytes;
    fuse_reply_write(request, bytes);
}

static void on_fsync(fuse_req_t request, fuse_ino_t ino UNUSED, int data_only UNUSED,
                     struct fuse_file_info *file UNUSED)
{
    record(REQUEST_FLUSH, 0, IMAGE_BYTES, NULL);
    fuse_reply_err(request, 0);
}

static _Noreturn void serve(int fuse_fd)
{
    static const struct fuse_lowlevel_ops handlers = {
        .lookup = on_lookup,
        .getattr = on_getattr,
        .open = on_open,
        .read = on_read,
        .write = on_write,
        .fsync = on_fsync,
    };
    char mounted[32];
    snprintf(mounted, sizeof(mounted), "/dev/fd/%d", fuse_fd);
    struct fuse_args arguments = FUSE_ARGS_INIT(1, (char *[]){"recorder"});
    struct fuse_session *session = fuse_session_new(&arguments, &handlers, sizeof(handlers), NULL);
    if (!session || fuse_session_mount(session, mounted) != 0)
        _exit(EXIT_FAILURE);
    /* libfuse can take the end of the mount for an error, and would report it after the verdict. */
    close(STDERR_FILENO);
    _exit(fuse_session_loop(session) != 0);
}

/* A thread would not do: if the rig died inside a mount, it would wait for itself for ever. */
static int mount_and_fork(const char *folder)
{
    int fuse_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    if (fuse_fd < 0)
        return -errno;
    char options[96];
    snprintf(options, sizeof(options), "fd=%d,rootmode=%o,user_id=%u,group_id=%u", fuse_fd, S_IFDIR,
             geteuid(), getegid());
    pid_t server = mount("recorder", folder, "fuse", 0, options) == 0 ? fork() : -1;
    if (server == 0)
        serve(fuse_fd);
    int err = server < 0 ? -errno : 0;
    close(fuse_fd);
    return err;
}

int recorder_start(const struct image *image, const char *folder)
{
    medium = image->bytes;
    recording =
        mmap(NULL, sizeof(*recording), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT(recording != MAP_FAILED);
    int result = mount_and_fork(folder);
    if (result == 0) {
        char path[PATH_MAX];
        snprintf(path, sizeof(path), "%s/image", folder);
        int fd = open(path, O_RDWR | O_CLOEXEC);
        result = fd < 0 ? -errno : fd;
        ASSERT(umount2(folder, MNT_DETACH) == 0);
    }
    return result < 0 ? log_failure(result, "cannot serve the image: %s", strerror(-result))
                      : result;
}

void recorder_clear(void)
{
    recording->count = recording->data_bytes = 0;
}

void recorder_add_to(struct trace *trace)
{
    for (size_t i = 0; i < recording->count; i++)
        trace_add(trace, recording->requests[i]);
}

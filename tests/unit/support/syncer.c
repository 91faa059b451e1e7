#include "syncer.h"

#include "unit.h"

static int sync_file(void *argument)
{
    struct syncer *syncer = argument;
    return fs_fsync(syncer->mounted->fs, syncer->file, false);
}

void start_sync(struct syncer *syncer, struct mounted *mounted, struct fs_file *file)
{
    *syncer = (struct syncer){.mounted = mounted, .file = file};
    task_start(&syncer->task, worker_self(), sync_file, syncer);
    let_others_run();
}

struct fs_file *file_with_an_append(struct mounted *mounted, const char *name)
{
    struct fs_file *file = open_file(mounted, name);
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, false));
    write_bytes(mounted, file, BLOCK, BLOCK, FILLER);
    return file;
}

#include "lane/image_readers.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

/* A killed reader's mark goes first. Its files close only after its memory has been freed. */
#define KILLED_READER_NS (10 * NS_PER_S)

static struct lane_volume volume_on(const struct device *device)
{
    struct stat image = {0};
    fstat(device->claim_fds[0], &image);
    return (struct lane_volume){image.st_dev, image.st_ino, device->start_bytes};
}

static bool has_living_reader(struct image_readers *readers, struct lane_marks *marks)
{
    bool has_one = false;
    for (unsigned i = 0; i < LANE_MARKS; i++) {
        uint32_t mark = marks->threads[i];
        has_one |= (mark & FUTEX_TID_MASK) != 0;
        if (mark != 0 && !(mark & FUTEX_TID_MASK)) {
            readers->killed_are_gone_at_ns = monotonic_ns() + KILLED_READER_NS;
            atomic_compare_exchange_strong(&marks->threads[i], &mark, 0);
        }
    }
    return has_one;
}

/* The marks in that place of the kernel's table of segments, if a trusted daemon made it. */
static struct lane_marks *attach_marks(int index)
{
    struct shmid_ds status;
    int id = shmctl(index, SHM_STAT, &status);
    if (id < 0 || !lane_segment_is_trusted(&status, sizeof(struct lane_notes)))
        return NULL;
    struct lane_notes *notes = shmat(id, NULL, 0);
    return notes == MAP_FAILED ? NULL : &notes->marks;
}

void image_readers_find_former(struct image_readers *readers, const struct device *device)
{
    struct lane_volume volume = volume_on(device);
    size_t capacity = 0;
    for (int index = shmctl(0, SHM_INFO, (void *)&(struct shm_info){0}); index >= 0; index--) {
        struct lane_marks *marks = attach_marks(index);
        if (!marks)
            continue;
        if (memcmp(&marks->volume, &volume, sizeof(volume)) != 0 ||
            !has_living_reader(readers, marks)) {
            shmdt(marks);
            continue;
        }
        readers->former =
            grow_array(readers->former, &capacity, readers->former_count + 1, sizeof(void *));
        readers->former[readers->former_count++] = marks;
    }
}

void image_readers_adopt(struct image_readers *readers, const struct device *device,
                         struct lane_marks *marks)
{
    marks->volume = volume_on(device);
    readers->own = marks;
}

bool image_readers_exist(struct image_readers *readers)
{
    bool has_one = readers->own && has_living_reader(readers, readers->own);
    for (size_t i = 0; i < readers->former_count; i++)
        has_one |= has_living_reader(readers, readers->former[i]);
    return has_one || monotonic_ns() < readers->killed_are_gone_at_ns;
}

void image_readers_destroy(struct image_readers *readers)
{
    for (size_t i = 0; i < readers->former_count; i++)
        shmdt(readers->former[i]);
    free(readers->former);
}

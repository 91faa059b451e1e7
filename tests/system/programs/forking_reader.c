/* forking_reader FILE: while a thread reads, children of _Fork() call setuid(). */
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CHILDREN = 30,
    READS_FOR_EACH = 5,
};

static int fd;
static sem_t reads;

static void *read_for_ever(void *argument)
{
    static _Alignas(4096) char buffer[1 << 20];
    while (pread(fd, buffer, sizeof(buffer), 4096) == sizeof(buffer))
        sem_post(&reads);
    return argument;
}

int main(int argc, char **argv)
{
    fd = argc == 2 ? open(argv[1], O_RDONLY | O_DIRECT) : -1;
    pthread_t reader;
    if (fd < 0 || sem_init(&reads, 0, 0) != 0 ||
        pthread_create(&reader, NULL, read_for_ever, NULL) != 0)
        return 2;
    for (int i = 0; i < CHILDREN; i++) {
        for (int j = 0; j < READS_FOR_EACH; j++)
            sem_wait(&reads);
        usleep(100);
        pid_t child = _Fork();
        if (child == 0)
            _exit(setuid(getuid()));
        int status;
        if (waitpid(child, &status, 0) != child || status != 0)
            return 1;
    }
    return 0;
}

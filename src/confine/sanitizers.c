#include "base/sanitizers.h"
#include "confine/confine.h"

#if defined(HAS_ASAN) || defined(HAS_TSAN)
#include <sanitizer/common_interface_defs.h>
#endif

#ifdef HAS_ASAN
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>
#include <semaphore.h>

/* Apptainer preloads a library into its fuse2fs, and passes on no ASAN_OPTIONS. */
__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

/* The check for leaks traces every thread and reads /proc, so a thread stays unconfined for it. */
static pthread_t leak_checker;
static sem_t is_exiting;

static void *check_leaks_at_exit(void *argument UNUSED)
{
    TEMP_FAILURE_RETRY(sem_wait(&is_exiting));
    __lsan_do_leak_check();
    return NULL;
}

static void wait_for_leak_check(void)
{
    sem_post(&is_exiting);
    pthread_join(leak_checker, NULL);
}

static void start_leak_checker(void)
{
    sem_init(&is_exiting, 0, 0);
    ASSERT(pthread_create(&leak_checker, NULL, check_leaks_at_exit, NULL) == 0);
    pthread_setname_np(leak_checker, "leak-checker");
    atexit(wait_for_leak_check);
}
#endif

void prepare_sanitizers(void)
{
#if defined(HAS_ASAN) || defined(HAS_TSAN)
    /* This opens the file for reports. */
    __sanitizer_get_report_path();
#endif
#ifdef HAS_ASAN
    start_leak_checker();
#endif
}

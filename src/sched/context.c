/* A fortified longjmp refuses to change stacks. */
#undef _FORTIFY_SOURCE

#include "sched/context.h"

#include "base/log.h"
#include "base/sanitizers.h"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef HAS_ASAN
#include <sanitizer/asan_interface.h>
#define ASAN_LEAVE(saved, to) __sanitizer_start_switch_fiber(saved, (to)->stack, (to)->stack_bytes)
#define ASAN_ARRIVE(saved) __sanitizer_finish_switch_fiber(saved, NULL, NULL)
#define ASAN_FORGET(context) ASAN_UNPOISON_MEMORY_REGION((context)->stack, (context)->stack_bytes)
#else
#define ASAN_LEAVE(saved, to) ((void)(saved))
#define ASAN_ARRIVE(saved) ((void)(saved))
#define ASAN_FORGET(context) ((void)0)
#endif

#ifdef HAS_TSAN
#define TSAN_CURRENT() __tsan_get_current_fiber()
#define TSAN_CREATE() __tsan_create_fiber(0)
#define TSAN_DESTROY(fiber) __tsan_destroy_fiber(fiber)
#define TSAN_SWITCH(fiber) __tsan_switch_to_fiber(fiber, 0)
#else
#define TSAN_CURRENT() NULL
#define TSAN_CREATE() NULL
#define TSAN_DESTROY(fiber) ((void)0)
#define TSAN_SWITCH(fiber) ((void)0)
#endif

/* Address space only: a fiber touches a few pages of it. */
#define STACK_BYTES (256 * KIB)
#define GUARD_BYTES (64 * KIB)

static _Thread_local void (*pending_entry)(void);

void context_adopt_thread(struct context *context)
{
    *context = (struct context){.tsan_fiber = TSAN_CURRENT()};
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, (void **)&context->stack, &context->stack_bytes);
        pthread_attr_destroy(&attributes);
    }
}

void context_create(struct context *context, void (*entry)(void))
{
    char *mapping = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, GUARD_BYTES, PROT_NONE) != 0) {
        log_line("out of memory for a stack");
        abort();
    }
    *context = (struct context){
        .entry = entry,
        .mapping = mapping,
        .stack = mapping + GUARD_BYTES,
        .stack_bytes = STACK_BYTES,
        .tsan_fiber = TSAN_CREATE(),
    };
}

void context_destroy(struct context *context)
{
    TSAN_DESTROY(context->tsan_fiber);
    ASAN_FORGET(context);
    munmap(context->mapping, GUARD_BYTES + STACK_BYTES);
}

static void first_frame(void)
{
    ASAN_ARRIVE(NULL);
    pending_entry();
}

static void prepare_first_frame(struct context *context, ucontext_t *start)
{
    getcontext(start);
    start->uc_stack.ss_sp = (void *)context->stack;
    start->uc_stack.ss_size = context->stack_bytes;
    start->uc_link = NULL;
    makecontext(start, first_frame, 0);
    pending_entry = context->entry;
    context->entry = NULL;
}

/* ucontext costs a system call for the signal mask, so it serves only to get onto a new stack. */
void context_switch(struct context *from, struct context *to)
{
    static _Thread_local ucontext_t start;
    void *fake_stack = NULL;
    if (sigsetjmp(from->resume_point, 0) != 0) {
        ASAN_ARRIVE(fake_stack);
        return;
    }
    bool is_new = to->entry != NULL;
    if (is_new)
        prepare_first_frame(to, &start);
    ASAN_LEAVE(&fake_stack, to);
    TSAN_SWITCH(to->tsan_fiber);
    if (is_new)
        setcontext(&start);
    siglongjmp(to->resume_point, 1);
}

/* Stacks and the switch between them. The only code that knows how, and tells the sanitizers. */
#pragma once

#include "base/util.h"

#include <setjmp.h>

struct context {
    sigjmp_buf resume_point;
    void (*entry)(void); /* set until the first switch to this context */
    void *mapping;       /* NULL for a thread's own stack */
    const void *stack;
    size_t stack_bytes;
    void *tsan_fiber;
};

/* Describes the calling thread's own stack. */
void context_adopt_thread(struct context *context);
/* `entry` runs at the first switch, and never returns. */
void context_create(struct context *context, void (*entry)(void));
void context_destroy(struct context *context);
void context_switch(struct context *from, struct context *to);

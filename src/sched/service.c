#include "sched/service.h"

static void set_and_wake(struct service *service, bool *flag, bool value)
{
    pthread_mutex_lock(&service->mutex);
    *flag = value;
    waitq_wake_all(&service->changed);
    pthread_mutex_unlock(&service->mutex);
}

static void service_main(void *argument)
{
    struct service *service = argument;
    service->run(service->argument);
    set_and_wake(service, &service->is_running, false);
}

void service_start(struct service *service, struct worker *worker, const char *name, fiber_fn *run,
                   void *argument)
{
    service->run = run;
    service->argument = argument;
    service->is_running = true;
    fiber_spawn(worker, name, service_main, service);
}

void service_kick(struct service *service)
{
    set_and_wake(service, &service->is_kicked, true);
}

bool service_wait(struct service *service, uint64_t deadline_ns)
{
    pthread_mutex_lock(&service->mutex);
    if (!service->is_kicked && !service->should_stop)
        waitq_wait_until(&service->changed, &service->mutex, "something to do", deadline_ns);
    service->is_kicked = false;
    bool carry_on = !service->should_stop;
    pthread_mutex_unlock(&service->mutex);
    return carry_on;
}

void service_stop(struct service *service)
{
    set_and_wake(service, &service->should_stop, true);
    pthread_mutex_lock(&service->mutex);
    while (service->is_running)
        waitq_wait(&service->changed, &service->mutex, "a service to end");
    pthread_mutex_unlock(&service->mutex);
}

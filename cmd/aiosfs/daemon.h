/* Being a daemon: going to the background, and signals. */
#pragma once

#include "options/options.h"

/*
 * Forks, before any thread exists. The parent exits once the child has called daemon_ready() or
 * has ended, with its status. The child gets the descriptor for that call, or a negative errno.
 */
int daemon_fork(void);
/* `ready_fd` is -1 in the foreground. `null_fd` is /dev/null, or -1. */
void daemon_ready(int ready_fd, int null_fd);

/* Fails if the file exists. Gives its absolute path, to free(). */
int daemon_create_lock_file(const char *path, char **resolved);
int daemon_set_oom_score(long score);

/* Blocks the signals that we handle, for all later threads too. Returns a signalfd. */
int daemon_catch_signals(void);

/* The main thread while the workers serve: it watches signals and the mount table. */
#pragma once

#include "fuse/server.h"

/* Returns when the volume is unmounted, or a signal asks for that. */
void watch_until_end(struct server *server, int signal_fd);

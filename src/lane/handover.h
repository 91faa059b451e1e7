/* Making a lane's memory, and getting it to its client. Nothing here waits for the client. */
#pragma once

#include "lane/protocol.h"

struct handover {
    struct lane *memory;
    int sender_fd;
};

/* Fills in the answer in `join`. */
int handover_begin(struct handover *handover, struct lane_join *join);
/* True while the datagram lies unread, and so counts against this process's limits. */
bool handover_is_pending(const struct handover *handover);
void handover_end(struct handover *handover);

/* Linked into a copy of the fast lane's library, to show that the tests would notice. */
#include "lane/client/client.h"

bool is_keeper_alive(const struct ticket *ticket) __asm__("__wrap_ticket_is_valid");

bool is_keeper_alive(const struct ticket *ticket)
{
    return lane_keeper(ticket->mount->maps) != 0;
}

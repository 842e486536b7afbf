// Host names to addresses, off the loop. One resolver serves every client.
#pragma once

#include <netdb.h>

struct mp_lookup;

// Called once on the loop's thread, never from within `mp_resolve`; the look-up is gone afterwards. It gets either
// TCP addresses, which it must pass to `freeaddrinfo`, or a reason that is good for the length of the call.
typedef void mp_resolved(void *owner, struct addrinfo *addresses, const char *reason);

// NULL if memory or threads ran out. A numeric address needs no thread.
struct mp_lookup *mp_resolve(const char *name, int port, mp_resolved *callback, void *owner);

// The callback will not come.
void mp_resolve_cancel(struct mp_lookup *lookup);

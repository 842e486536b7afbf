// An HTTP server on the loop: libmicrohttpd, with a deadline for each client and a queue of requests for Lua.
#pragma once

#include "runtime/buffer.h"
#include "runtime/loop.h"

#include <microhttpd.h>
#include <sys/queue.h>

// In the two phases where it is Lua's turn, the connection is suspended and has no deadline.
enum mp_phase {
  MP_AWAITING_HEAD,
  MP_HEAD_WITH_LUA,
  MP_ADMITTED,
  MP_READING_BODY,
  MP_WHOLE_WITH_LUA,
  MP_REPLYING,
  MP_LINGERING,
};

struct mp_client {
  TAILQ_ENTRY(mp_client) link;
  struct mp_server *server;
  struct MHD_Connection *connection;
  int socket;
  ev_timer deadline;
  ev_io drain;
  enum mp_phase phase;
  lua_Integer ticket;
  bool news, unread;
  const char *method, *dropped;
  char *target;
  struct mp_buffer body;
  size_t limit;
  unsigned status;
  struct MHD_Response *response;
};

// Embed it zeroed, and set `source.id` and the limits.
struct mp_server {
  struct mp_source source;
  unsigned most_clients;
  double seconds;
  size_t room;  // For the bodies that are being read, all together.
  size_t small; // So many bytes of each body need no room.
  struct MHD_Daemon *daemon;
  ev_io watcher;
  ev_timer runner;
  TAILQ_HEAD(, mp_client) clients;
  unsigned connected, lingering;
  lua_Integer last_ticket;
};

// Listens on a numeric address. Gives the port, or -1 with errno set.
int mp_server_open(struct mp_server *self, const char *address, const char *port);
void mp_server_close(struct mp_server *self);

static inline bool mp_client_with_lua(const struct mp_client *client) {
  return client->phase == MP_HEAD_WITH_LUA || client->phase == MP_WHOLE_WITH_LUA;
}

// Ends Lua's turn, with MP_ADMITTED or MP_REPLYING.
void mp_client_resume(struct mp_client *client, enum mp_phase phase);
void mp_client_drop_body(struct mp_client *client);

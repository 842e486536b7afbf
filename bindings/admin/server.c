// Runs libmicrohttpd on the loop through its epoll descriptor, and bounds what its clients can hold.
//
// libmicrohttpd's own timeout counts silence, which a byte now and then defeats. So each phase has a fixed deadline.
#include "bindings/admin/server.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CROWDED_SECONDS 1.0
#define LINGER_SECONDS 2.0
#define MOST_LINGERING 32
#define CONNECTION_BYTES ((size_t)32 * 1024)

static void allow(struct mp_client *client, double seconds) {
  client->deadline.repeat = seconds;
  ev_timer_again(mp_loop(), &client->deadline);
}

static void run_after(struct mp_server *self, double seconds) {
  ev_timer_stop(mp_loop(), &self->runner);
  ev_timer_set(&self->runner, seconds, 0);
  ev_timer_start(mp_loop(), &self->runner);
}

static void run(struct mp_server *self) {
  MHD_UNSIGNED_LONG_LONG milliseconds;
  bool was_full = self->connected >= self->most_clients;
  MHD_run(self->daemon);
  if (was_full && self->connected < self->most_clients) {
    run_after(self, 0); // Only the next run listens again.
  } else if (MHD_get_timeout(self->daemon, &milliseconds) == MHD_YES) {
    run_after(self, (double)milliseconds / 1000);
  }
}

static void sockets_ready(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop, (void)events;
  run(MP_OWNER(watcher, struct mp_server, watcher));
}

static void run_due(struct ev_loop *loop, ev_timer *timer, int events) {
  (void)loop, (void)events;
  run(MP_OWNER(timer, struct mp_server, runner));
}

static size_t room_for(const struct mp_server *self, size_t size) {
  return size > self->small ? size - self->small : 0;
}

void mp_client_drop_body(struct mp_client *client) {
  client->server->room += room_for(client->server, mp_buffer_size(&client->body));
  mp_buffer_free(&client->body);
}

static void end_request(struct mp_client *client) {
  mp_client_drop_body(client);
  free(client->target);
  if (client->response) {
    MHD_destroy_response(client->response);
  }
  client->response = NULL;
  client->dropped = client->target = NULL;
  client->news = false;
  client->phase = MP_AWAITING_HEAD;
}

static void release(struct mp_client *client) {
  if (client->phase == MP_LINGERING) {
    ev_io_stop(mp_loop(), &client->drain);
    close(client->socket);
    client->server->lingering--;
  }
  ev_timer_stop(mp_loop(), &client->deadline);
  TAILQ_REMOVE(&client->server->clients, client, link);
  free(client);
}

static void too_slow(struct ev_loop *loop, ev_timer *timer, int events) {
  (void)loop, (void)events;
  struct mp_client *client = MP_OWNER(timer, struct mp_client, deadline);
  if (client->phase == MP_LINGERING) {
    release(client);
    return;
  }
  shutdown(client->socket, SHUT_RDWR);
  // One that has stopped reading gives no event until it is woken this way.
  MHD_set_connection_option(client->connection, MHD_CONNECTION_OPTION_TIMEOUT, 1U);
  run_after(client->server, 0);
}

static void drain(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop, (void)events;
  ssize_t got = recv(watcher->fd, NULL, (size_t)1 << 20, MSG_TRUNC | MSG_DONTWAIT);
  if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) {
    release(MP_OWNER(watcher, struct mp_client, drain));
  }
}

// Closing a socket with unread bytes resets it, and a client that is still sending would never see why it was refused.
static void disconnect(struct mp_client *client) {
  struct mp_server *self = client->server;
  end_request(client);
  self->connected--;
  bool lingers = client->unread && self->lingering < MOST_LINGERING;
  if (!lingers || (client->socket = fcntl(client->socket, F_DUPFD_CLOEXEC, 0)) < 0) {
    release(client);
    return;
  }
  self->lingering++;
  client->phase = MP_LINGERING;
  ev_io_init(&client->drain, drain, client->socket, EV_READ);
  ev_io_start(mp_loop(), &client->drain);
  allow(client, LINGER_SECONDS);
}

// When every place is taken, those that are sending no request soon make way.
static void hurry_idlers(struct mp_server *self) {
  struct mp_client *client;
  TAILQ_FOREACH(client, &self->clients, link) {
    if (client->phase == MP_AWAITING_HEAD && ev_timer_remaining(mp_loop(), &client->deadline) > CROWDED_SECONDS) {
      allow(client, CROWDED_SECONDS);
    }
  }
}

static void on_connection(void *owner, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode code) {
  struct mp_server *self = owner;
  if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
    if (*context) {
      disconnect(*context);
    }
    return;
  }
  int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
  struct mp_client *client = *context = calloc(1, sizeof *client);
  if (!client) {
    shutdown(socket, SHUT_RDWR);
    return;
  }
  *client = (struct mp_client){.server = self, .connection = connection, .socket = socket};
  TAILQ_INSERT_TAIL(&self->clients, client, link);
  ev_init(&client->deadline, too_slow);
  allow(client, self->seconds);
  if (++self->connected >= self->most_clients) {
    hurry_idlers(self);
  }
}

// The only place that sees the target as it was sent, before its escapes are undone.
static void *on_target(void *owner, const char *target, struct MHD_Connection *connection) {
  (void)owner;
  struct mp_client *client = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
  if (client) {
    end_request(client);
    client->target = strdup(target ? target : "");
  }
  return client;
}

static void on_completed(void *owner, struct MHD_Connection *connection, void **context,
                         enum MHD_RequestTerminationCode code) {
  (void)connection, (void)code;
  struct mp_server *self = owner;
  if (*context) {
    end_request(*context);
    allow(*context, self->seconds);
  }
}

static void hand_to_lua(struct mp_client *client, enum mp_phase phase) {
  client->phase = phase;
  client->news = true;
  client->unread = phase == MP_HEAD_WITH_LUA;
  client->ticket = ++client->server->last_ticket;
  allow(client, 0);
  MHD_suspend_connection(client->connection);
  mp_ready(&client->server->source);
}

void mp_client_resume(struct mp_client *client, enum mp_phase phase) {
  client->phase = phase;
  client->news = false;
  allow(client, client->server->seconds);
  MHD_resume_connection(client->connection);
  run_after(client->server, 0);
}

// No reply can be queued in the middle of a body, so the rest of one that is too large is read and dropped.
static void take(struct mp_client *client, const char *bytes, size_t size) {
  if (client->dropped) {
    return;
  }
  size_t had = mp_buffer_size(&client->body);
  size_t needed = room_for(client->server, had + size) - room_for(client->server, had);
  if (size > client->limit - had) {
    client->dropped = "limit";
  } else if (needed > client->server->room || !mp_buffer_append(&client->body, bytes, size)) {
    client->dropped = "room";
  } else {
    client->server->room -= needed;
    return;
  }
  mp_client_drop_body(client);
}

static bool has_body(struct MHD_Connection *connection) {
  const char *length = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
  return (length && strcmp(length, "0") != 0) ||
         MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Transfer-Encoding");
}

static enum MHD_Result on_request(void *owner, struct MHD_Connection *connection, const char *path, const char *method,
                                  const char *version, const char *bytes, size_t *size, void **context) {
  (void)owner, (void)path, (void)version;
  struct mp_client *client = *context;
  if (!client || !client->target) {
    return MHD_NO;
  }
  client->method = method;
  if (client->phase == MP_AWAITING_HEAD && has_body(connection)) {
    hand_to_lua(client, MP_HEAD_WITH_LUA);
  } else if (client->phase == MP_AWAITING_HEAD || client->phase == MP_ADMITTED) {
    client->phase = MP_READING_BODY;
  } else if (client->phase == MP_READING_BODY && *size > 0) {
    take(client, bytes, *size);
    *size = 0;
  } else if (client->phase == MP_READING_BODY) {
    hand_to_lua(client, MP_WHOLE_WITH_LUA);
  } else if (client->phase == MP_REPLYING) {
    return client->response ? MHD_queue_response(connection, client->status, client->response) : MHD_NO;
  }
  return MHD_YES;
}

static int listen_on(const char *address, const char *port, int *bound) {
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  if (getaddrinfo(address, port, &hints, &found) != 0) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  struct sockaddr_in6 own = {0}; // Both families keep the port in the same place.
  socklen_t size = sizeof own;
  int yes = 1, listener = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  bool listens = listener >= 0 && setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
                 bind(listener, found->ai_addr, found->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0 &&
                 getsockname(listener, (struct sockaddr *)&own, &size) == 0;
  int cause = errno;
  freeaddrinfo(found);
  if (!listens && listener >= 0) {
    close(listener);
  }
  errno = cause;
  *bound = ntohs(own.sin6_port);
  return listens ? listener : -1;
}

int mp_server_open(struct mp_server *self, const char *address, const char *port) {
  int bound = 0, listener = listen_on(address, port, &bound);
  if (listener < 0) {
    return -1;
  }
  TAILQ_INIT(&self->clients);
  self->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request, self, //
                                  MHD_OPTION_LISTEN_SOCKET, listener,                                        //
                                  MHD_OPTION_CONNECTION_LIMIT, self->most_clients,                           //
                                  MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES,                      //
                                  MHD_OPTION_NOTIFY_CONNECTION, on_connection, self,                         //
                                  MHD_OPTION_URI_LOG_CALLBACK, on_target, self,                              //
                                  MHD_OPTION_NOTIFY_COMPLETED, on_completed, self, MHD_OPTION_END);
  if (!self->daemon) {
    close(listener);
    errno = ENOMEM;
    return -1;
  }
  int descriptor = MHD_get_daemon_info(self->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
  ev_io_init(&self->watcher, sockets_ready, descriptor, EV_READ);
  ev_io_start(mp_loop(), &self->watcher);
  ev_init(&self->runner, run_due);
  run_after(self, 0);
  return bound;
}

void mp_server_close(struct mp_server *self) {
  if (!self->daemon) {
    return;
  }
  // The last replies get two passes to leave. Then, as libmicrohttpd demands, nothing may stay suspended.
  MHD_run(self->daemon);
  MHD_run(self->daemon);
  struct mp_client *client, *next;
  TAILQ_FOREACH(client, &self->clients, link) {
    if (mp_client_with_lua(client)) {
      mp_client_resume(client, MP_REPLYING);
    }
  }
  ev_io_stop(mp_loop(), &self->watcher);
  ev_timer_stop(mp_loop(), &self->runner);
  MHD_stop_daemon(self->daemon);
  self->daemon = NULL;
  for (client = TAILQ_FIRST(&self->clients); client; client = next) {
    next = TAILQ_NEXT(client, link);
    release(client);
  }
  mp_forget(&self->source);
}

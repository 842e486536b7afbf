// The states of a connection, from the look-up to its end.
#include "runtime/socket.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

// Room for a whole TLS record, so that OpenSSL never holds bytes of which the loop does not know.
#define READ_ROOM ((size_t)16 << 10)
#define READ_PER_TURN ((size_t)256 << 10)
// An empty buffer larger than this is freed once it has had time to be used again.
#define KEPT_CAPACITY ((size_t)64 << 10)
#define SHRINK_SECONDS 1.0
// How long an address may stay silent while another is still untried.
#define ADDRESS_SECONDS 2.0

enum { WOULD_BLOCK = -1, BROKEN = -2 };

static void close_descriptor(struct mp_socket *self) {
  ev_io_stop(mp_loop(), &self->reader);
  ev_io_stop(mp_loop(), &self->writer);
  ev_timer_stop(mp_loop(), &self->timer);
  if (self->state >= MP_CONNECTING) {
    close(self->descriptor);
    self->state = MP_RESOLVING;
  }
}

static void disconnect(struct mp_socket *self) {
  close_descriptor(self);
  ev_prepare_stop(mp_loop(), &self->flusher);
  if (self->lookup) {
    mp_resolve_cancel(self->lookup);
  }
  if (self->addresses) {
    freeaddrinfo(self->addresses);
  }
  SSL_free(self->tls);
  mp_buffer_free(&self->output);
  self->lookup = NULL;
  self->addresses = self->untried = NULL;
  self->tls = NULL;
  self->state = MP_CLOSED;
}

static void fail(struct mp_socket *self, const char *context, const char *cause) {
  snprintf(self->reason, sizeof self->reason, "%s%s", context, cause);
  disconnect(self);
  mp_ready(&self->source);
}

static void fail_transfer(struct mp_socket *self) {
  fail(self, self->tls ? "TLS: " : "", self->tls ? mp_tls_failure(self->tls) : strerror(errno));
}

static void restart_timer(struct mp_socket *self, double seconds) {
  ev_timer_stop(mp_loop(), &self->timer);
  ev_timer_set(&self->timer, seconds, 0);
  ev_timer_start(mp_loop(), &self->timer);
}

static void plan_shrinking(struct mp_socket *self) {
  bool large = self->input.capacity > KEPT_CAPACITY || self->output.capacity > KEPT_CAPACITY;
  if (large && self->state == MP_OPEN && !ev_is_active(&self->timer)) {
    restart_timer(self, SHRINK_SECONDS);
  }
}

static void shrink(struct mp_buffer *buffer) {
  if (buffer->capacity > KEPT_CAPACITY && mp_buffer_size(buffer) == 0) {
    mp_buffer_free(buffer);
  }
}

// What a call of OpenSSL's that failed means: 0 for the end of the input, WOULD_BLOCK or BROKEN.
static ssize_t tls_setback(struct mp_socket *self, int result) {
  int error = SSL_get_error(self->tls, result);
  if (error == SSL_ERROR_WANT_WRITE) {
    ev_io_start(mp_loop(), &self->writer);
  }
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
    return WOULD_BLOCK;
  }
  return error == SSL_ERROR_ZERO_RETURN ? 0 : BROKEN;
}

static ssize_t transfer(struct mp_socket *self, bool sending, char *bytes, size_t size) {
  if (self->tls) {
    size_t moved = 0;
    ERR_clear_error();
    errno = 0;
    int result = sending ? SSL_write_ex(self->tls, bytes, size, &moved) : SSL_read_ex(self->tls, bytes, size, &moved);
    return result > 0 ? (ssize_t)moved : tls_setback(self, result);
  }
  ssize_t moved = sending ? send(self->descriptor, bytes, size, MSG_NOSIGNAL) : recv(self->descriptor, bytes, size, 0);
  if (moved >= 0) {
    return moved;
  }
  return errno == EAGAIN || errno == EINTR ? WOULD_BLOCK : BROKEN;
}

static void receive(struct mp_socket *self) {
  for (size_t total = 0; total < READ_PER_TURN;) {
    if (mp_buffer_size(&self->input) >= MP_MAX_INPUT) {
      ev_io_stop(mp_loop(), &self->reader);
      break;
    }
    char *bytes = mp_buffer_reserve(&self->input, READ_ROOM);
    if (!bytes) {
      fail(self, "", "not enough memory");
      break;
    }
    size_t room = self->input.capacity - self->input.end;
    room = room < READ_PER_TURN ? room : READ_PER_TURN;
    ssize_t size = transfer(self, false, bytes, room);
    if (size == 0) {
      fail(self, "", "the server closed the connection");
    } else if (size == BROKEN) {
      fail_transfer(self);
    }
    if (size <= 0) {
      break;
    }
    self->input.end += (size_t)size;
    self->received += size;
    total += (size_t)size;
    mp_ready(&self->source);
    if (!self->tls && (size_t)size < room) {
      break;
    }
  }
  plan_shrinking(self);
}

static void flush(struct mp_socket *self) {
  ssize_t size = 1;
  while (size > 0 && mp_buffer_size(&self->output) > 0) {
    size = transfer(self, true, mp_buffer_bytes(&self->output), mp_buffer_size(&self->output));
    mp_buffer_consume(&self->output, size > 0 ? (size_t)size : 0);
  }
  if (size == WOULD_BLOCK) {
    ev_io_start(mp_loop(), &self->writer);
  } else if (size <= 0) {
    // What the server said before it hung up explains more than a broken pipe does.
    receive(self);
    if (self->state == MP_OPEN) {
      fail(self, "", "the server closed the connection");
    }
  }
  plan_shrinking(self);
}

static void become_open(struct mp_socket *self) {
  self->state = MP_OPEN;
  self->opened = true;
  mp_ready(&self->source);
  flush(self);
}

static void shake_hands(struct mp_socket *self) {
  ERR_clear_error();
  errno = 0;
  int result = SSL_do_handshake(self->tls);
  if (result == 1) {
    become_open(self);
  } else if (tls_setback(self, result) != WOULD_BLOCK) {
    fail(self, "TLS handshake failed: ", mp_tls_failure(self->tls));
  }
}

static void tune(int descriptor) {
  static const struct {
    int level, name, value;
  } options[] = {
      {IPPROTO_TCP, TCP_NODELAY, 1},    {SOL_SOCKET, SO_KEEPALIVE, 1}, {IPPROTO_TCP, TCP_KEEPIDLE, 30},
      {IPPROTO_TCP, TCP_KEEPINTVL, 10}, {IPPROTO_TCP, TCP_KEEPCNT, 3},
  };
  for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
    setsockopt(descriptor, options[i].level, options[i].name, &options[i].value, sizeof options[i].value);
  }
}

// `error` is what became of the address before.
static void try_next_address(struct mp_socket *self, int error) {
  while (self->untried) {
    close_descriptor(self);
    const struct addrinfo *address = self->untried;
    self->untried = address->ai_next;
    self->descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    self->state = self->descriptor >= 0 ? MP_CONNECTING : MP_RESOLVING;
    if (self->descriptor >= 0 &&
        (connect(self->descriptor, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS)) {
      tune(self->descriptor);
      ev_io_set(&self->reader, self->descriptor, EV_READ);
      ev_io_set(&self->writer, self->descriptor, EV_WRITE);
      ev_io_start(mp_loop(), &self->writer);
      if (self->untried) {
        restart_timer(self, ADDRESS_SECONDS);
      }
      return;
    }
    error = errno;
  }
  fail(self, "cannot connect: ", strerror(error));
}

static void finish_connecting(struct mp_socket *self) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(self->descriptor, SOL_SOCKET, SO_ERROR, &error, &size) != 0 || error != 0) {
    try_next_address(self, error ? error : errno);
    return;
  }
  ev_timer_stop(mp_loop(), &self->timer);
  ev_io_start(mp_loop(), &self->reader);
  if (!self->tls) {
    become_open(self);
  } else if (SSL_set_fd(self->tls, self->descriptor)) {
    self->state = MP_HANDSHAKING;
    shake_hands(self);
  } else {
    fail_transfer(self);
  }
}

static void on_io(struct ev_loop *loop, ev_io *watcher, int events) {
  struct mp_socket *self = watcher->data;
  if (watcher == &self->writer) {
    ev_io_stop(loop, watcher);
  }
  if (self->state == MP_CONNECTING) {
    finish_connecting(self);
  } else if (self->state == MP_HANDSHAKING) {
    shake_hands(self);
  } else if (events & EV_READ) {
    receive(self);
  } else {
    flush(self);
  }
}

static void on_prepare(struct ev_loop *loop, ev_prepare *watcher, int events) {
  (void)events;
  ev_prepare_stop(loop, watcher);
  flush(MP_OWNER(watcher, struct mp_socket, flusher));
}

static void on_timer(struct ev_loop *loop, ev_timer *watcher, int events) {
  (void)loop, (void)events;
  struct mp_socket *self = MP_OWNER(watcher, struct mp_socket, timer);
  if (self->state == MP_CONNECTING) {
    try_next_address(self, ETIMEDOUT);
  } else {
    shrink(&self->input);
    shrink(&self->output);
    plan_shrinking(self);
  }
}

static void resolved(void *owner, struct addrinfo *addresses, const char *reason) {
  struct mp_socket *self = owner;
  self->lookup = NULL;
  self->addresses = self->untried = addresses;
  if (addresses) {
    try_next_address(self, 0);
  } else {
    fail(self, "", reason);
  }
}

void mp_socket_connect(struct mp_socket *self, const char *host, int port, const struct mp_tls *tls) {
  ev_init(&self->reader, on_io);
  ev_init(&self->writer, on_io);
  ev_init(&self->flusher, on_prepare);
  ev_init(&self->timer, on_timer);
  self->reader.data = self->writer.data = self;
  self->state = MP_RESOLVING;
  char reason[sizeof self->reason] = "not enough memory";
  self->tls = tls ? mp_tls_new(tls, reason, sizeof reason) : NULL;
  self->lookup = self->tls || !tls ? mp_resolve(host, port, resolved, self) : NULL;
  if (!self->lookup) {
    fail(self, "", reason);
  }
}

void mp_socket_commit(struct mp_socket *self, size_t size) {
  if (self->state == MP_CLOSED) {
    mp_buffer_free(&self->output);
    return;
  }
  self->output.end += size;
  if (self->state == MP_OPEN && !ev_is_active(&self->writer)) {
    ev_prepare_start(mp_loop(), &self->flusher);
  }
}

void mp_socket_consume(struct mp_socket *self, size_t size) {
  mp_buffer_consume(&self->input, size);
  if (self->state == MP_OPEN && !ev_is_active(&self->reader)) {
    ev_io_start(mp_loop(), &self->reader);
  }
}

void mp_socket_abort(struct mp_socket *self, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(self->reason, sizeof self->reason, format, arguments);
  va_end(arguments);
  disconnect(self);
  mp_buffer_free(&self->input);
}

void mp_socket_close(struct mp_socket *self) {
  if (self->state == MP_OPEN) {
    flush(self);
  }
  // Closing with input unread would reset the connection, and drop what was just sent.
  if (self->state == MP_OPEN) {
    mp_buffer_consume(&self->input, mp_buffer_size(&self->input));
    receive(self);
  }
  if (self->state == MP_OPEN && self->tls) {
    SSL_shutdown(self->tls);
    ERR_clear_error();
  }
  disconnect(self);
  mp_buffer_free(&self->input);
  mp_forget(&self->source);
  self->reason[0] = '\0';
}

// A client connection that never blocks: resolving, TCP, TLS, and a buffer each way.
//
// The source is ready when the connection opens, when bytes arrive and when it fails. Output leaves once per turn
// of the loop, so all that Lua wrote in that turn costs one system call.
#pragma once

#include "runtime/buffer.h"
#include "runtime/loop.h"
#include "runtime/resolver.h"
#include "runtime/tls.h"

// Reading pauses while this much input waits. A protocol must be able to consume some of any such amount.
#define MP_MAX_INPUT ((size_t)2 << 20)

enum mp_socket_state { MP_CLOSED, MP_RESOLVING, MP_CONNECTING, MP_HANDSHAKING, MP_OPEN };

// A zeroed one is closed.
struct mp_socket {
  struct mp_source source;
  struct mp_buffer input, output;
  enum mp_socket_state state;
  bool opened; // It has been open, whatever it is now.
  lua_Integer received;
  char reason[512]; // Why it failed. The input that came before is still there.

  int descriptor; // From MP_CONNECTING on.
  struct mp_lookup *lookup;
  struct addrinfo *addresses, *untried;
  SSL *tls;
  ev_io reader, writer;
  ev_prepare flusher;
  ev_timer timer;
};

// `tls` may be NULL. Nothing that is passed in needs to outlive the call.
void mp_socket_connect(struct mp_socket *self, const char *host, int port, const struct mp_tls *tls);

// Sends `size` bytes that were put into `mp_buffer_reserve(&self->output, size)`.
void mp_socket_commit(struct mp_socket *self, size_t size);

// Drops input that has been dealt with.
void mp_socket_consume(struct mp_socket *self, size_t size);

// Ends the connection for a reason of the protocol's, and drops its input. The source is not made ready.
__attribute__((format(printf, 2, 3))) void mp_socket_abort(struct mp_socket *self, const char *format, ...);

// Tries once more to send, then releases everything.
void mp_socket_close(struct mp_socket *self);

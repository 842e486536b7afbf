// The client's side of TLS, with the server's certificate and name always verified.
#pragma once

#include <openssl/ssl.h>

// Files in PEM. Any may be NULL, but not `name`.
struct mp_tls {
  const char *ca, *cert, *key, *name;
};

// A session that still needs its descriptor, or NULL and a reason.
SSL *mp_tls_new(const struct mp_tls *options, char *reason, size_t size);

// Why the last call on the session failed.
const char *mp_tls_failure(const SSL *session);

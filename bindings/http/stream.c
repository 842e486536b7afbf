// A server's GOAWAY names the last stream that it will process. libcurl tells of that only in its trace, and only to
// the one request that happened to read it. Should the trace's words change, requests just stay in doubt.
#include "bindings/http/stream.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static LIST_HEAD(, mp_stream) streams = LIST_HEAD_INITIALIZER(streams);

static const void *connection_of(CURL *easy) {
  struct curl_tlssessioninfo *session = NULL;
  return curl_easy_getinfo(easy, CURLINFO_TLS_SSL_PTR, &session) == CURLE_OK && session ? session->internals : NULL;
}

static void limit(struct mp_stream *stream, long last_served) {
  stream->last_served = last_served < stream->last_served ? last_served : stream->last_served;
  stream->refused = stream->id > stream->last_served;
}

void mp_stream_end(struct mp_stream *self) {
  if (self->connection) {
    LIST_REMOVE(self, link);
    self->connection = NULL;
  }
}

static void opened(struct mp_stream *self, const void *connection, long id) {
  mp_stream_end(self);
  *self = (struct mp_stream){.connection = connection, .id = id, .last_served = LONG_MAX};
  if (!connection) {
    return;
  }
  struct mp_stream *other;
  LIST_FOREACH(other, &streams, link) {
    if (other->connection == connection) {
      limit(self, other->last_served);
      break;
    }
  }
  LIST_INSERT_HEAD(&streams, self, link);
}

static void going_away(const void *connection, long last_served) {
  struct mp_stream *stream;
  LIST_FOREACH(stream, &streams, link) {
    if (stream->connection == connection) {
      limit(stream, last_served);
    }
  }
}

// Only the start of a line counts, since other lines quote headers.
static const char *after(const char *line, const char *start) {
  return strncmp(line, start, strlen(start)) == 0 ? line + strlen(start) : NULL;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the type is libcurl's.
static int follow(CURL *easy, curl_infotype kind, char *bytes, size_t size, void *owner) {
  if (kind != CURLINFO_TEXT) {
    return 0;
  }
  struct mp_stream *self = owner;
  char line[80];
  snprintf(line, sizeof line, "%.*s", (int)size, bytes);
  // libcurl 7 and 8 differ in both of these.
  const char *id = after(line, "[HTTP/2] [");
  id = id && strstr(id, "] OPENED stream") ? id : after(line, "Using Stream ID: ");
  bool goaway = after(line, "recveived GOAWAY, ") || after(line, "received GOAWAY, ");
  const char *last = goaway ? strstr(line, "last_stream=") : NULL;
  if (id) {
    opened(self, connection_of(easy), strtol(id, NULL, 10));
  } else if (last) {
    going_away(connection_of(easy), strtol(strchr(last, '=') + 1, NULL, 10));
  } else if (after(line, "REFUSED_STREAM, retrying")) {
    self->refused = true;
  } else if (after(line, "Connection died")) {
    mp_stream_end(self); // The next connection may get the same address.
  }
  return 0;
}

void mp_stream_watch(struct mp_stream *self, CURL *easy) {
  curl_easy_setopt(easy, CURLOPT_DEBUGFUNCTION, follow);
  curl_easy_setopt(easy, CURLOPT_DEBUGDATA, self);
  curl_easy_setopt(easy, CURLOPT_VERBOSE, 1L);
}

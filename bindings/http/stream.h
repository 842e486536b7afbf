// Finds out whether an HTTP/2 server has said that it did not process a request, which is then safe to send again.
#pragma once

#include <curl/curl.h>
#include <stdbool.h>
#include <sys/queue.h>

// Embed it zeroed.
struct mp_stream {
  LIST_ENTRY(mp_stream) link;
  const void *connection; // NULL unless the stream is open.
  long id, last_served;
  bool refused;
};

// Follows the handle's requests. `refused` then tells of the latest.
void mp_stream_watch(struct mp_stream *self, CURL *easy);
// Call it when a request has ended. It keeps `refused`.
void mp_stream_end(struct mp_stream *self);

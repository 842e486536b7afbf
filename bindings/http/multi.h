// Runs libcurl's transfers on the event loop. They share one cache of connections and names.
#pragma once

#include <curl/curl.h>
#include <stdbool.h>
#include <sys/queue.h>

// A piece of work that waits for its share of the loop. It belongs to multi.c.
struct mp_chore {
  TAILQ_ENTRY(mp_chore) link;
  void (*run)(struct mp_chore *chore); // NULL unless it is queued.
};

// Embed it zeroed in the transfer's owner. `ended` is called once, later, after the handle has left the loop.
struct mp_transfer {
  CURL *easy;
  void (*ended)(struct mp_transfer *transfer, CURLcode code);
  struct mp_chore chore;
  bool running;
};

void mp_transfer_start(struct mp_transfer *transfer);

// Does nothing to a transfer that has ended or was never started; `ended` is not called.
void mp_transfer_stop(struct mp_transfer *transfer);

// Runs libcurl's transfers on the event loop. They share one cache of connections and names.
#pragma once

#include <curl/curl.h>
#include <stdbool.h>

// Embed it in the transfer's owner. `ended` is called once, after the handle has left the loop.
struct mp_transfer {
  CURL *easy;
  void (*ended)(struct mp_transfer *transfer, CURLcode code);
  bool running;
};

bool mp_transfer_start(struct mp_transfer *transfer);

// Does nothing to a transfer that is not running; `ended` is not called.
void mp_transfer_stop(struct mp_transfer *transfer);

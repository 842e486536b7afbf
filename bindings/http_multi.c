// Joins libcurl's multi-socket interface to libev: a watcher for each socket, and one timer.
#include "bindings/http_multi.h"

#include "runtime/loop.h"

#include <stdlib.h>

#define IDLE_CONNECTIONS 256L

static CURLM *multi;
static ev_timer timer;

static void act(curl_socket_t socket, int events) {
  int count;
  curl_multi_socket_action(multi, socket, events, &count);
  for (CURLMsg *news; (news = curl_multi_info_read(multi, &count));) {
    CURLcode code = news->data.result;
    char *owner = NULL;
    curl_easy_getinfo(news->easy_handle, CURLINFO_PRIVATE, &owner);
    struct mp_transfer *transfer = (void *)owner;
    mp_transfer_stop(transfer);
    transfer->ended(transfer, code);
  }
}

static void socket_ready(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop;
  act(watcher->fd, (events & EV_READ ? CURL_CSELECT_IN : 0) | (events & EV_WRITE ? CURL_CSELECT_OUT : 0));
}

static void timer_fired(struct ev_loop *loop, ev_timer *watcher, int events) {
  (void)loop, (void)watcher, (void)events;
  act(CURL_SOCKET_TIMEOUT, 0);
}

static int watch_socket(CURL *easy, curl_socket_t socket, int wanted, void *unused, void *assigned) {
  (void)easy, (void)unused;
  ev_io *watcher = assigned;
  if (watcher) {
    ev_io_stop(mp_loop(), watcher);
  }
  if (wanted == CURL_POLL_REMOVE) {
    free(watcher);
    return 0;
  }
  watcher = watcher ? watcher : malloc(sizeof *watcher);
  if (!watcher) {
    return -1;
  }
  curl_multi_assign(multi, socket, watcher);
  int events = (wanted & CURL_POLL_IN ? EV_READ : 0) | (wanted & CURL_POLL_OUT ? EV_WRITE : 0);
  ev_io_init(watcher, socket_ready, socket, events);
  ev_io_start(mp_loop(), watcher);
  return 0;
}

static int set_timer(CURLM *owner, long milliseconds, void *unused) {
  (void)owner, (void)unused;
  ev_timer_stop(mp_loop(), &timer);
  if (milliseconds >= 0) {
    // libcurl does not ask again for a timer that fired early, as one would that counted from a stale time.
    ev_now_update(mp_loop());
    ev_timer_init(&timer, timer_fired, milliseconds ? (double)(milliseconds + 1) / 1000 : 0, 0);
    ev_timer_start(mp_loop(), &timer);
  }
  return 0;
}

bool mp_transfer_start(struct mp_transfer *transfer) {
  if (!multi) {
    multi = curl_multi_init();
    curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, IDLE_CONNECTIONS);
  }
  curl_easy_setopt(transfer->easy, CURLOPT_PRIVATE, transfer);
  transfer->running = curl_multi_add_handle(multi, transfer->easy) == CURLM_OK;
  return transfer->running;
}

void mp_transfer_stop(struct mp_transfer *transfer) {
  if (transfer->running) {
    transfer->running = false;
    curl_multi_remove_handle(multi, transfer->easy);
  }
}

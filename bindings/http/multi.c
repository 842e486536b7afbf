// Joins libcurl's multi-socket interface to libev: a watcher for each socket, and one timer.
//
// A TLS handshake takes milliseconds of CPU, and hundreds may be due at once. So transfers that are to start and
// sockets that are ready wait in one queue, of which each pass of the loop serves a slice.
#include "bindings/http/multi.h"

#include "runtime/loop.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define IDLE_CONNECTIONS 512L
#define SLICE_SECONDS 0.001

struct connection {
  ev_io watcher;
  struct mp_chore chore;
  int events;
};

static CURLM *multi;
static ev_timer timer;
static ev_idle server;
static TAILQ_HEAD(, mp_chore) chores = TAILQ_HEAD_INITIALIZER(chores);

static void withdraw(struct mp_chore *chore) {
  if (chore->run) {
    chore->run = NULL;
    TAILQ_REMOVE(&chores, chore, link);
  }
}

static void enqueue(struct mp_chore *chore, void (*run)(struct mp_chore *chore)) {
  if (!chore->run) {
    chore->run = run;
    TAILQ_INSERT_TAIL(&chores, chore, link);
    ev_idle_start(mp_loop(), &server);
  }
}

static void serve(struct ev_loop *loop, ev_idle *watcher, int events) {
  (void)events;
  ev_tstamp began = ev_time();
  for (struct mp_chore *chore; (chore = TAILQ_FIRST(&chores));) {
    void (*run)(struct mp_chore *) = chore->run;
    withdraw(chore);
    run(chore);
    if (fabs(ev_time() - began) > SLICE_SECONDS) {
      return;
    }
  }
  ev_idle_stop(loop, watcher);
}

// NULL for a handle of libcurl's own.
static struct mp_transfer *transfer_of(CURL *easy) {
  char *owner = NULL;
  curl_easy_getinfo(easy, CURLINFO_PRIVATE, &owner);
  return (void *)owner;
}

static void act(curl_socket_t socket, int events) {
  int count;
  curl_multi_socket_action(multi, socket, events, &count);
  for (CURLMsg *news; (news = curl_multi_info_read(multi, &count));) {
    CURLcode code = news->data.result;
    struct mp_transfer *transfer = transfer_of(news->easy_handle);
    mp_transfer_stop(transfer);
    transfer->ended(transfer, code);
  }
}

static void use_socket(struct mp_chore *chore) {
  struct connection *connection = MP_OWNER(chore, struct connection, chore);
  act(connection->watcher.fd, connection->events);
}

static void socket_ready(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop;
  struct connection *connection = MP_OWNER(watcher, struct connection, watcher);
  connection->events = (events & EV_READ ? CURL_CSELECT_IN : 0) | (events & EV_WRITE ? CURL_CSELECT_OUT : 0);
  enqueue(&connection->chore, use_socket);
}

static void timer_fired(struct ev_loop *loop, ev_timer *watcher, int events) {
  (void)loop, (void)watcher, (void)events;
  act(CURL_SOCKET_TIMEOUT, 0);
}

static void starve(struct mp_chore *chore) {
  struct mp_transfer *transfer = MP_OWNER(chore, struct mp_transfer, chore);
  mp_transfer_stop(transfer);
  transfer->ended(transfer, CURLE_OUT_OF_MEMORY);
}

static int watch_socket(CURL *easy, curl_socket_t socket, int wanted, void *unused, void *assigned) {
  (void)unused;
  struct connection *connection = assigned;
  if (connection) {
    ev_io_stop(mp_loop(), &connection->watcher);
    withdraw(&connection->chore);
  }
  if (wanted == CURL_POLL_REMOVE) {
    free(connection);
    return 0;
  }
  connection = connection ? connection : calloc(1, sizeof *connection);
  if (!connection) {
    // To report a failure to libcurl would abort every transfer, not just this one.
    struct mp_transfer *transfer = transfer_of(easy);
    if (transfer && transfer->running) {
      enqueue(&transfer->chore, starve);
    }
    return 0;
  }
  curl_multi_assign(multi, socket, connection);
  int events = (wanted & CURL_POLL_IN ? EV_READ : 0) | (wanted & CURL_POLL_OUT ? EV_WRITE : 0);
  ev_io_init(&connection->watcher, socket_ready, socket, events);
  ev_io_start(mp_loop(), &connection->watcher);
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

static void begin(struct mp_chore *chore) {
  struct mp_transfer *transfer = MP_OWNER(chore, struct mp_transfer, chore);
  curl_easy_setopt(transfer->easy, CURLOPT_PRIVATE, transfer);
  transfer->running = curl_multi_add_handle(multi, transfer->easy) == CURLM_OK;
  if (transfer->running) {
    act(CURL_SOCKET_TIMEOUT, 0);
  } else {
    transfer->ended(transfer, CURLE_OUT_OF_MEMORY);
  }
}

void mp_transfer_start(struct mp_transfer *transfer) {
  if (!ev_cb(&server)) {
    // An idle watcher runs only when nothing of its priority or a higher one is pending.
    ev_idle_init(&server, serve);
    ev_set_priority(&server, EV_MAXPRI);
  }
  if (!multi) {
    multi = curl_multi_init();
    curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(multi, CURLMOPT_TIMERFUNCTION, set_timer);
    long share = sysconf(_SC_OPEN_MAX) / 8;
    curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, share < IDLE_CONNECTIONS ? share : IDLE_CONNECTIONS);
  }
  enqueue(&transfer->chore, begin);
}

void mp_transfer_stop(struct mp_transfer *transfer) {
  withdraw(&transfer->chore);
  if (transfer->running) {
    transfer->running = false;
    curl_multi_remove_handle(multi, transfer->easy);
  }
}

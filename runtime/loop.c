// The event loop and the ready queue, which is a ring through its sources.
#include "runtime/loop.h"

static struct ev_loop *loop;
static struct mp_source ring = {.previous = &ring, .next = &ring};

bool mp_loop_open(void) {
  // The default loop would reap every child, and so break `io.popen():close()`.
  loop = ev_loop_new(EVFLAG_AUTO | EVFLAG_NOENV | EVFLAG_NOSIGMASK);
  return loop != NULL;
}

struct ev_loop *mp_loop(void) {
  return loop;
}

void mp_ready(struct mp_source *source) {
  if (source->next) {
    return;
  }
  source->previous = ring.previous;
  source->next = &ring;
  ring.previous->next = source;
  ring.previous = source;
  ev_break(loop, EVBREAK_ONE);
}

void mp_forget(struct mp_source *source) {
  if (source->next) {
    source->previous->next = source->next;
    source->next->previous = source->previous;
    source->previous = source->next = NULL;
  }
}

struct mp_source *mp_next_ready(void) {
  struct mp_source *source = ring.next;
  if (source == &ring) {
    return NULL;
  }
  mp_forget(source);
  return source;
}

static void time_is_up(struct ev_loop *running, ev_timer *timer, int events) {
  (void)timer, (void)events;
  ev_break(running, EVBREAK_ONE);
}

void mp_wait(double seconds) {
  if (!(seconds > 0) || ring.next != &ring) {
    ev_run(loop, EVRUN_NOWAIT);
    return;
  }
  ev_timer deadline;
  ev_now_update(loop);
  ev_timer_init(&deadline, time_is_up, seconds, 0);
  ev_timer_start(loop, &deadline);
  ev_run(loop, 0);
  ev_timer_stop(loop, &deadline);
}

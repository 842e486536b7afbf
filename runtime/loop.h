// The process's one event loop, and the queue of objects that have news for Lua.
//
// A library callback never calls Lua. It stores what happened in its object and calls `mp_ready`; Lua pulls later.
// Everything here belongs to the loop's thread; other threads go through thread.h.
#pragma once

#include <ev.h>
#include <lua.h>
#include <stdbool.h>
#include <stddef.h>

// The struct that holds `pointer` as its `member`.
#define MP_OWNER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

// An object's place in the ready queue. Embed it zeroed and set `id`; queueing never allocates.
struct mp_source {
  lua_Integer id;
  struct mp_source *previous, *next;
};

bool mp_loop_open(void);
struct ev_loop *mp_loop(void);

// Queues the source unless it is queued already.
void mp_ready(struct mp_source *source);

// Takes the source out of the queue, if it is there. It must be called before the source's memory goes.
void mp_forget(struct mp_source *source);

// Takes the oldest source from the queue, or gives NULL.
struct mp_source *mp_next_ready(void);

// Runs the loop until a source is ready or the time is up, and at least once.
void mp_wait(double seconds);

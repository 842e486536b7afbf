// Work that would block the loop: threads, and their way back to it.
#pragma once

#include <stdbool.h>

// One piece of work. Embed it in a struct from `malloc`, never in Lua's memory: Lua may close the object that asked
// for it while a thread still runs it. The usual way is a pointer back to that object, which its `close` clears and
// only the loop's thread reads; `done` then frees the job if nobody waits for it any more.
struct mp_job {
  void (*run)(struct mp_job *job);  // On a worker thread. It touches neither Lua nor the loop.
  void (*done)(struct mp_job *job); // Afterwards, on the loop's thread. It may call `mp_ready` and free the job.
  struct mp_job *next;
};

// Jobs that share up to `limit` threads, first come first served. Threads end when there is no work.
// Give it static storage: `static struct mp_pool pool = {.limit = 8};`.
struct mp_pool {
  int limit;
  int threads;
  struct mp_job *first, *last;
};

// Called once, after `mp_loop_open`.
void mp_threads_open(void);

// False if no thread could be started; the job is then still the caller's.
bool mp_job_start(struct mp_pool *pool, struct mp_job *job);

// Takes back a job that no thread has begun. If this gives false, `done` is still to come.
bool mp_job_cancel(struct mp_pool *pool, struct mp_job *job);

// Has `job->done` called on the loop's thread. Any thread may call it; pools do so by themselves.
void mp_job_report(struct mp_job *job);

// Starts a detached thread that has every signal blocked.
bool mp_thread_start(void *(*run)(void *argument), void *argument);

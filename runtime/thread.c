// Worker threads, and the list on which they hand finished jobs to the loop.
#include "runtime/thread.h"

#include "runtime/loop.h"

#include <pthread.h>
#include <signal.h>

// Guards every pool and the finished list. It is never held while a job runs.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mp_pool finished;
static ev_async wake;

static void append(struct mp_pool *pool, struct mp_job *job) {
  job->next = NULL;
  *(pool->last ? &pool->last->next : &pool->first) = job;
  pool->last = job;
}

static struct mp_job *take(struct mp_pool *pool) {
  struct mp_job *job = pool->first;
  if (job) {
    pool->first = job->next;
    pool->last = job->next ? pool->last : NULL;
  }
  return job;
}

static void deliver(struct ev_loop *loop, ev_async *watcher, int events) {
  (void)loop, (void)watcher, (void)events;
  pthread_mutex_lock(&lock);
  struct mp_job *job = finished.first;
  finished.first = finished.last = NULL;
  pthread_mutex_unlock(&lock);
  while (job) {
    struct mp_job *next = job->next;
    job->done(job);
    job = next;
  }
}

void mp_threads_open(void) {
  ev_async_init(&wake, deliver);
  ev_async_start(mp_loop(), &wake);
}

void mp_job_report(struct mp_job *job) {
  pthread_mutex_lock(&lock);
  append(&finished, job);
  pthread_mutex_unlock(&lock);
  ev_async_send(mp_loop(), &wake);
}

static void *work(void *argument) {
  struct mp_pool *pool = argument;
  for (;;) {
    pthread_mutex_lock(&lock);
    struct mp_job *job = take(pool);
    pool->threads -= job == NULL;
    pthread_mutex_unlock(&lock);
    if (!job) {
      return NULL;
    }
    job->run(job);
    mp_job_report(job);
  }
}

bool mp_job_start(struct mp_pool *pool, struct mp_job *job) {
  pthread_mutex_lock(&lock);
  if (pool->threads < pool->limit && mp_thread_start(work, pool)) {
    pool->threads++;
  }
  bool served = pool->threads > 0;
  if (served) {
    append(pool, job);
  }
  pthread_mutex_unlock(&lock);
  return served;
}

bool mp_job_cancel(struct mp_pool *pool, struct mp_job *job) {
  pthread_mutex_lock(&lock);
  struct mp_job *before = NULL;
  struct mp_job *found = pool->first;
  while (found && found != job) {
    before = found;
    found = found->next;
  }
  if (found) {
    *(before ? &before->next : &pool->first) = found->next;
    pool->last = found->next ? pool->last : before;
  }
  pthread_mutex_unlock(&lock);
  return found != NULL;
}

bool mp_thread_start(void *(*run)(void *argument), void *argument) {
  sigset_t all;
  sigset_t before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = pthread_create(&thread, NULL, run, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started) {
    pthread_detach(thread);
  }
  return started;
}

// A thread writes the log, since a pipe or a terminal can block, and its flags are not ours to change.
#include "runtime/log.h"

#include "runtime/buffer.h"
#include "runtime/thread.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_QUEUED ((size_t)4 << 20)
#define EXIT_SECONDS 2

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static pthread_cond_t is_idle = PTHREAD_COND_INITIALIZER;
static struct mp_buffer queued;
static size_t dropped;
static bool busy, started;

// Whole lines of at most PIPE_BUF go in one write, so that processes which share a pipe do not mix theirs.
static void write_lines(const char *text, size_t size) {
  while (size > 0) {
    const char *last = size > PIPE_BUF ? memrchr(text, '\n', PIPE_BUF) : NULL;
    ssize_t written = write(STDERR_FILENO, text, last ? (size_t)(last - text) + 1 : size);
    if (written >= 0) {
      text += written;
      size -= (size_t)written;
    } else if (errno == EAGAIN) {
      poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

static void *write_log(void *unused) {
  pthread_mutex_lock(&lock);
  for (;;) {
    while (!queued.data && dropped == 0) {
      busy = false;
      pthread_cond_signal(&is_idle);
      pthread_cond_wait(&has_work, &lock);
    }
    struct mp_buffer batch = queued;
    size_t lost = dropped;
    queued = (struct mp_buffer){0};
    dropped = 0;
    pthread_mutex_unlock(&lock);
    write_lines(batch.data, batch.end);
    mp_buffer_free(&batch);
    if (lost > 0) {
      char notice[128];
      snprintf(notice, sizeof notice, "moonpost: dropped %zu log lines, since standard error was not read\n", lost);
      write_lines(notice, strlen(notice));
    }
    pthread_mutex_lock(&lock);
  }
  return unused;
}

static void drain(void) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += EXIT_SECONDS;
  pthread_mutex_lock(&lock);
  while (busy && pthread_cond_timedwait(&is_idle, &lock, &deadline) == 0) {
  }
  pthread_mutex_unlock(&lock);
}

void mp_log(const char *line, size_t size) {
  started = started || (mp_thread_start(write_log, NULL) && (atexit(drain), true));
  if (!started) {
    write_lines(line, size);
    return;
  }
  pthread_mutex_lock(&lock);
  // Once one line is dropped, so are all until the writer is back: its notice then stands where the gap is.
  if (dropped > 0 || queued.end >= MAX_QUEUED || !mp_buffer_append(&queued, line, size)) {
    dropped++;
  }
  busy = true;
  pthread_mutex_unlock(&lock);
  pthread_cond_signal(&has_work);
}

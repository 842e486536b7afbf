// Runs getaddrinfo as a job, since it blocks.
#include "runtime/resolver.h"

#include "runtime/loop.h"
#include "runtime/thread.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct mp_lookup {
  struct mp_job job;
  mp_resolved *callback; // NULL once cancelled.
  void *owner;
  struct addrinfo *addresses;
  int status, system_error;
  char port[12];
  char name[];
};

static struct mp_pool pool = {.limit = 8};

static void look_up(struct mp_lookup *lookup, int flags) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
  lookup->status = getaddrinfo(lookup->name, lookup->port, &hints, &lookup->addresses);
  lookup->system_error = errno;
}

static void run(struct mp_job *job) {
  look_up(MP_OWNER(job, struct mp_lookup, job), 0);
}

static void done(struct mp_job *job) {
  struct mp_lookup *lookup = MP_OWNER(job, struct mp_lookup, job);
  if (lookup->callback && lookup->status == 0) {
    lookup->callback(lookup->owner, lookup->addresses, NULL);
  } else if (lookup->callback) {
    char reason[384];
    const char *cause = lookup->status == EAI_SYSTEM ? strerror(lookup->system_error) : gai_strerror(lookup->status);
    snprintf(reason, sizeof reason, "cannot resolve %.255s: %s", lookup->name, cause);
    lookup->callback(lookup->owner, NULL, reason);
  } else if (lookup->status == 0) {
    freeaddrinfo(lookup->addresses);
  }
  free(lookup);
}

struct mp_lookup *mp_resolve(const char *name, int port, mp_resolved *callback, void *owner) {
  size_t size = strlen(name) + 1;
  struct mp_lookup *lookup = malloc(sizeof *lookup + size);
  if (!lookup) {
    return NULL;
  }
  *lookup = (struct mp_lookup){.job = {.run = run, .done = done}, .callback = callback, .owner = owner};
  memcpy(lookup->name, name, size);
  snprintf(lookup->port, sizeof lookup->port, "%d", port);
  look_up(lookup, AI_NUMERICHOST);
  if (lookup->status == 0) {
    mp_job_report(&lookup->job);
  } else if (!mp_job_start(&pool, &lookup->job)) {
    free(lookup);
    return NULL;
  }
  return lookup;
}

void mp_resolve_cancel(struct mp_lookup *lookup) {
  lookup->callback = NULL;
  if (mp_job_cancel(&pool, &lookup->job)) {
    free(lookup);
  }
}

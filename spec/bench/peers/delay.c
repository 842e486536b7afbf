/* Makes a server on loopback seem far away: every byte takes half of the round trip in each direction.
 * It sleeps between reads and writes and limits no rate, so it is not what a benchmark through it measures.
 * Usage: delay SERVER_PORT ROUND_TRIP_MS. It prints the port that it listens on, and runs until it is stopped. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { READ_BYTES = 256 * 1024, SECOND = 1000000000 };

struct chunk {
  struct chunk *next;
  long long due;
  size_t size;
  char bytes[];
};

struct direction {
  int from, to;
};

static long long one_way;

static void require(int ok, const char *what) {
  if (!ok) {
    perror(what);
    exit(1);
  }
}

static long long now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (long long)t.tv_sec * SECOND + t.tv_nsec;
}

/* NULL at the end of the stream. */
static struct chunk *read_chunk(int from) {
  char bytes[READ_BYTES];
  ssize_t size = read(from, bytes, sizeof bytes);
  if (size <= 0) {
    return NULL;
  }
  struct chunk *chunk = malloc(sizeof *chunk + (size_t)size);
  require(chunk != NULL, "malloc");
  *chunk = (struct chunk){.due = now() + one_way, .size = (size_t)size};
  memcpy(chunk->bytes, bytes, chunk->size);
  return chunk;
}

static void *relay(void *argument) {
  struct direction *direction = argument;
  struct pollfd source = {.fd = direction->from, .events = POLLIN};
  struct chunk *first = NULL, *last = NULL;
  while (first || source.fd >= 0) {
    long long left = first ? first->due - now() : SECOND;
    if (left <= 0) {
      struct chunk *sent = first;
      send(direction->to, sent->bytes, sent->size, MSG_NOSIGNAL);
      first = sent->next;
      free(sent);
    } else if (ppoll(&source, 1, &(struct timespec){left / SECOND, left % SECOND}, NULL) > 0) {
      struct chunk *chunk = read_chunk(source.fd);
      if (chunk) {
        *(first ? &last->next : &first) = chunk;
        last = chunk;
      } else {
        source.fd = -1;
      }
    }
  }
  shutdown(direction->to, SHUT_WR);
  free(direction);
  return NULL;
}

static void start_relay(int from, int to) {
  setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  struct direction *direction = malloc(sizeof *direction);
  require(direction != NULL, "malloc");
  *direction = (struct direction){from, to};
  pthread_t thread;
  require(pthread_create(&thread, NULL, relay, direction) == 0, "pthread_create");
  pthread_detach(thread);
}

int main(int argc, char **argv) {
  require(argc == 3, "reading SERVER_PORT ROUND_TRIP_MS");
  one_way = strtoll(argv[2], NULL, 10) * SECOND / 2000;
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 64) == 0, "listen");
  require(getsockname(listener, (struct sockaddr *)&address, &size) == 0, "getsockname");
  printf("port %d\n", ntohs(address.sin_port));
  fflush(stdout);

  address.sin_port = htons((uint16_t)strtol(argv[1], NULL, 10));
  for (;;) {
    int client = accept(listener, NULL, NULL), server = socket(AF_INET, SOCK_STREAM, 0);
    require(client >= 0 && connect(server, (struct sockaddr *)&address, size) == 0, "connect");
    start_relay(client, server);
    start_relay(server, client);
  }
}

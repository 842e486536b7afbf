// Runs one case of slab_spec.lua against runtime/slab.c, in a process whose slab is still empty.
#include "runtime/slab.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define EXPECT(condition) expect(condition, #condition)
#define MANY 100000

static unsigned char *blocks[MANY];

static void expect(bool holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "expected %s\n", what);
    exit(EXIT_FAILURE);
  }
}

static void take_all(size_t count, size_t size) {
  for (size_t i = 0; i < count; i++) {
    EXPECT((blocks[i] = mp_slab_take(size)) != NULL);
    memset(blocks[i], 1, size);
  }
}

static void give_all(size_t count) {
  for (size_t i = 0; i < count; i++) {
    mp_slab_give(blocks[i]);
  }
}

// From now on the kernel gives this process no more address space.
static void forbid_growth(void) {
  struct rlimit limit;
  EXPECT(getrlimit(RLIMIT_AS, &limit) == 0);
  limit.rlim_cur = 0;
  EXPECT(setrlimit(RLIMIT_AS, &limit) == 0);
}

static void apart(void) {
  static size_t sizes[MANY];
  uint64_t seed = 1;
  for (int step = 0; step < 5 * MANY; step++) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    size_t i = (seed >> 33) % (MANY / 5);
    if (blocks[i]) {
      EXPECT(blocks[i][0] == i % 251 && memcmp(blocks[i], blocks[i] + 1, sizes[i] - 1) == 0);
      mp_slab_give(blocks[i]);
    }
    // The sizes drift, so that pages empty and pass from one size to another.
    sizes[i] = ((size_t)step / 400 + (seed >> 20) % 64) % MP_SLAB_LARGEST + 1;
    blocks[i] = mp_slab_take(sizes[i]);
    EXPECT(blocks[i] && (uintptr_t)blocks[i] % MP_SLAB_GRAIN == 0);
    memset(blocks[i], (int)(i % 251), sizes[i]);
  }
}

static void order(void) {
  take_all(100, 56);
  for (size_t i = 0; i < 100; i++) {
    mp_slab_give(blocks[i * 37 % 100]);
  }
  for (size_t i = 0; i < 100; i++) {
    EXPECT(mp_slab_take(56) == blocks[i] && (i == 0 || blocks[i] > blocks[i - 1]));
  }
}

static void gaps(void) {
  take_all(MANY, 100);
  forbid_growth();
  for (size_t i = 0; i < MANY; i += 2) {
    mp_slab_give(blocks[i]);
  }
  take_all(MANY / 2, 100);
}

static void exhausted(void) {
  take_all(MANY / 2, 100);
  forbid_growth();
  size_t more = 0;
  for (; mp_slab_take(MP_SLAB_LARGEST); more++) {
    EXPECT(more < MANY);
  }
  give_all(MANY / 2);
  take_all(MANY / 25, MP_SLAB_LARGEST);
}

static size_t count_resident(void) {
  size_t count = 0;
  for (size_t i = 0; i < MANY; i++) {
    unsigned char state;
    EXPECT(mincore(blocks[i] - (uintptr_t)blocks[i] % (uintptr_t)getpagesize(), 1, &state) == 0);
    count += state & 1;
  }
  return count;
}

static void returned(void) {
  take_all(MANY, MP_SLAB_LARGEST);
  EXPECT(count_resident() > MANY * 9 / 10);
  give_all(MANY);
  EXPECT(count_resident() < MANY / 3);
}

static void write_freed(void) {
  take_all(1, 40);
  give_all(1);
  blocks[0][0] = 2;
}

static void write_past(void) {
  take_all(2, 48);
  blocks[0][48] = 2;
}

int main(int argc, char **argv) {
  static const struct {
    const char *name;
    void (*run)(void);
  } cases[] = {
      {"apart", apart},           {"order", order},       {"gaps", gaps},
      {"exhausted", exhausted},   {"returned", returned}, {"write_freed", write_freed},
      {"write_past", write_past},
  };
  for (size_t i = 0; argc == 2 && i < sizeof cases / sizeof *cases; i++) {
    if (strcmp(argv[1], cases[i].name) == 0) {
      cases[i].run();
      // The leak check at a normal exit needs address space, which some cases have forbidden.
      _exit(EXIT_SUCCESS);
    }
  }
  return EXIT_FAILURE;
}

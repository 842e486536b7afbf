// The counting allocator behind the Lua state.
#include "runtime/memory.h"

#include "runtime/slab.h"
#include "runtime/watchdog.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static size_t used;
static size_t limit = SIZE_MAX;
static size_t largest_small;

void mp_use_slabs(void) {
  largest_small = MP_SLAB_LARGEST;
}

static bool is_small(size_t size) {
  return size <= largest_small;
}

static void release(void *block, size_t size) {
  if (is_small(size)) {
    mp_slab_give(block);
  } else {
    free(block);
  }
}

static void *take(size_t size) {
  return is_small(size) ? mp_slab_take(size) : malloc(size);
}

static bool is_refused(size_t more) {
  return (used > limit || more > limit - used) && mp_watchdog_entered();
}

// These two stay out of line, so that freeing saves no registers.
__attribute__((noinline)) static void *create(size_t size) {
  void *block = is_refused(size) ? NULL : take(size);
  used += block ? size : 0;
  return block;
}

__attribute__((noinline)) static void *resize(void *block, size_t held, size_t size) {
  if (size > held && is_refused(size - held)) {
    return NULL;
  }
  bool both_large = !is_small(held) && !is_small(size);
  void *moved = both_large ? realloc(block, size) : take(size);
  if (moved && !both_large) {
    memcpy(moved, block, held < size ? held : size);
    release(block, held);
  }
  used += moved ? size - held : 0;
  return moved;
}

void *mp_allocate(void *unused, void *block, size_t old_size, size_t new_size) {
  (void)unused;
  // Without a block, Lua passes the kind of the new object as the old size.
  if (!block) {
    return new_size > 0 ? create(new_size) : NULL;
  }
  if (new_size > 0) {
    return resize(block, old_size, new_size);
  }
  used -= old_size;
  release(block, old_size);
  return NULL;
}

void mp_limit_memory(size_t bytes) {
  limit = bytes;
}

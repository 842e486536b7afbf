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
  if (block && is_small(size)) {
    mp_slab_give(block);
  } else {
    free(block);
  }
}

static void *resize(void *block, size_t held, size_t size) {
  if (block && !is_small(held) && !is_small(size)) {
    return realloc(block, size);
  }
  void *moved = is_small(size) ? mp_slab_take(size) : malloc(size);
  if (moved && block) {
    memcpy(moved, block, held < size ? held : size);
    release(block, held);
  }
  return moved;
}

void *mp_allocate(void *unused, void *block, size_t old_size, size_t new_size) {
  (void)unused;
  // Without a block, Lua passes the kind of the new object as the old size.
  size_t held = block ? old_size : 0;
  if (new_size == 0) {
    release(block, held);
    used -= held;
    return NULL;
  }
  if (new_size > held && (used > limit || new_size - held > limit - used) && mp_watchdog_entered()) {
    return NULL;
  }
  void *moved = resize(block, held, new_size);
  if (moved) {
    used += new_size - held;
  }
  return moved;
}

void mp_limit_memory(size_t bytes) {
  limit = bytes;
}

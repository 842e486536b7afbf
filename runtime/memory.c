// The counting allocator behind the Lua state.
#include "runtime/memory.h"

#include "runtime/watchdog.h"

#include <stdint.h>
#include <stdlib.h>

static size_t used;
static size_t limit = SIZE_MAX;

void *mp_allocate(void *unused, void *block, size_t old_size, size_t new_size) {
  (void)unused;
  // Without a block, Lua passes the kind of the new object as the old size.
  size_t held = block ? old_size : 0;
  if (new_size == 0) {
    free(block);
    used -= held;
    return NULL;
  }
  if (new_size > held && (used > limit || new_size - held > limit - used) && mp_watchdog_entered()) {
    return NULL;
  }
  void *moved = block ? realloc(block, new_size) : malloc(new_size);
  if (moved) {
    used += new_size - held;
  }
  return moved;
}

void mp_limit_memory(size_t bytes) {
  limit = bytes;
}

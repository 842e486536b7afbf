// Lua's allocator, which counts and can refuse.
#pragma once

#include <stddef.h>

// Call it before the first allocation. Without it each block comes from malloc, where specs can make it fail.
void mp_use_slabs(void);

void *mp_allocate(void *unused, void *block, size_t old_size, size_t new_size);

// Past this many bytes, Lua cannot grow while users' code runs. Our own code always can, so that it can clean up.
void mp_limit_memory(size_t bytes);

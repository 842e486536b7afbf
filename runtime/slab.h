// Small blocks for the Lua state. Only the loop's thread may use them.
#pragma once

#include <stddef.h>

#define MP_SLAB_GRAIN 16
#define MP_SLAB_LARGEST 1024

// `size` is from 1 to MP_SLAB_LARGEST. The block is aligned to MP_SLAB_GRAIN. NULL if the kernel has no more memory.
void *mp_slab_take(size_t size);
void mp_slab_give(void *block);

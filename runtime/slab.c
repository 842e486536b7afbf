// Pages of equal blocks, handed out in address order.
//
// Messages move through the roles in batches, and are later swept in the same order. When their tables and strings lie
// one after another the processor fetches them ahead; scattered by a general allocator's free lists, each is a miss.
#include "runtime/slab.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

// Under AddressSanitizer, all but the bytes that were asked for is poisoned, and each block has such a gap after it.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>
#define GAP MP_SLAB_GRAIN
#define POISON __asan_poison_memory_region
#define UNPOISON __asan_unpoison_memory_region
#define SEARCH_FOR_POINTERS __lsan_register_root_region
#else
#define GAP 0
#define POISON(start, size) (void)0
#define UNPOISON(start, size) (void)0
#define SEARCH_FOR_POINTERS(start, size) (void)0
#endif

#define PAGE ((size_t)32768)
#define REGION ((size_t)2 << 20)
#define WORDS (PAGE / MP_SLAB_GRAIN / 64)
#define FIRST_BLOCK ((size_t)320)
// Empty pages beyond these give their memory back, all but the part that links them.
#define KEPT_PAGES 512

struct page {
  struct page *next, *previous;
  uint32_t size, reciprocal, capacity, free_count, first_word;
  bool listed;
  uint64_t free_bits[WORDS];
};
_Static_assert(sizeof(struct page) <= FIRST_BLOCK, "the blocks start after the header");

// `current` is being filled. The others are listed once a quarter of them is free.
static struct { struct page *current, *roomy; } classes[(MP_SLAB_LARGEST + GAP) / MP_SLAB_GRAIN + 1];

static struct page *empty;
static size_t empty_count;
static char *unused, *unused_end;

static bool add_region(void) {
  char *mapped = mmap(NULL, 2 * REGION, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    return false;
  }
  size_t before = -(uintptr_t)mapped % REGION;
  // A command that never outgrows its first region should not pay for a huge page.
  bool growing = unused != NULL;
  unused = mapped + before;
  unused_end = unused + REGION;
  if (before > 0) {
    munmap(mapped, before);
  }
  munmap(unused_end, REGION - before);
  SEARCH_FOR_POINTERS(unused, REGION);
  if (growing) {
    madvise(unused, REGION, MADV_HUGEPAGE);
  }
  return true;
}

static struct page *new_page(uint32_t size) {
  struct page *page = empty;
  if (page) {
    empty = page->next;
    empty_count--;
  } else if (unused != unused_end || add_region()) {
    page = (struct page *)unused;
    unused += PAGE;
    POISON((char *)page + sizeof *page, PAGE - sizeof *page);
  } else {
    return NULL;
  }
  uint32_t capacity = (uint32_t)((PAGE - FIRST_BLOCK) / size);
  *page =
      (struct page){.size = size, .reciprocal = UINT32_MAX / size + 1, .capacity = capacity, .free_count = capacity};
  memset(page->free_bits, 0xFF, capacity / 64 * sizeof(uint64_t));
  page->free_bits[capacity / 64] = ((uint64_t)1 << capacity % 64) - 1;
  return page;
}

static void unlist(struct page *page) {
  *(page->previous ? &page->previous->next : &classes[page->size / MP_SLAB_GRAIN].roomy) = page->next;
  if (page->next) {
    page->next->previous = page->previous;
  }
  page->listed = false;
}

// The rare paths stay out of line, so that the common ones save no registers.
__attribute__((noinline)) static struct page *next_page(size_t class) {
  struct page *page = classes[class].roomy;
  if (page) {
    unlist(page);
  } else {
    page = new_page((uint32_t)(class * MP_SLAB_GRAIN));
  }
  return classes[class].current = page;
}

void *mp_slab_take(size_t size) {
  size_t class = (size + GAP + MP_SLAB_GRAIN - 1) / MP_SLAB_GRAIN;
  struct page *page = classes[class].current;
  if ((!page || page->free_count == 0) && !(page = next_page(class))) {
    return NULL;
  }
  uint32_t word = page->first_word;
  while (page->free_bits[word] == 0) {
    word++;
  }
  size_t index = (size_t)word * 64 + (size_t)__builtin_ctzll(page->free_bits[word]);
  page->free_bits[word] &= page->free_bits[word] - 1;
  page->first_word = word;
  page->free_count--;
  char *block = (char *)page + FIRST_BLOCK + index * page->size;
  UNPOISON(block, size);
  return block;
}

__attribute__((noinline)) static void retire(struct page *page) {
  if (empty_count++ >= KEPT_PAGES) {
    madvise((char *)page + PAGE / 8, PAGE - PAGE / 8, MADV_DONTNEED);
  }
  page->next = empty;
  empty = page;
}

void mp_slab_give(void *block) {
  size_t offset = (uintptr_t)block % PAGE;
  struct page *page = (struct page *)((char *)block - offset);
  uint32_t index = (uint32_t)((uint64_t)(offset - FIRST_BLOCK) * page->reciprocal >> 32);
  POISON(block, page->size);
  page->free_bits[index / 64] |= (uint64_t)1 << index % 64;
  page->first_word = index / 64 < page->first_word ? index / 64 : page->first_word;
  page->free_count++;

  size_t class = page->size / MP_SLAB_GRAIN;
  if (page == classes[class].current) {
    return;
  }
  if (page->free_count == page->capacity) {
    unlist(page);
    retire(page);
  } else if (!page->listed && page->free_count >= page->capacity / 4) {
    page->listed = true;
    page->previous = NULL;
    page->next = classes[class].roomy;
    if (page->next) {
      page->next->previous = page;
    }
    classes[class].roomy = page;
  }
}

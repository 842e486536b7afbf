// A queue of bytes. A zeroed one is empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

struct mp_buffer {
  char *data;
  size_t start, end, capacity;
};

static inline size_t mp_buffer_size(const struct mp_buffer *self) {
  return self->end - self->start;
}

// The oldest bytes, of a buffer that is not empty.
static inline char *mp_buffer_bytes(const struct mp_buffer *self) {
  return self->data + self->start;
}

// The slow half of `mp_buffer_reserve`.
char *mp_buffer_grow(struct mp_buffer *self, size_t size);

// Room for `size` more bytes, or NULL. They count once they are added to `end`, and those already written there
// survive a call for more room.
static inline char *mp_buffer_reserve(struct mp_buffer *self, size_t size) {
  return self->data && self->capacity - self->end >= size ? self->data + self->end : mp_buffer_grow(self, size);
}

static inline bool mp_buffer_append(struct mp_buffer *self, const void *bytes, size_t size) {
  char *room = mp_buffer_reserve(self, size);
  if (room) {
    memcpy(room, bytes, size);
    self->end += size;
  }
  return room != NULL;
}

void mp_buffer_consume(struct mp_buffer *self, size_t size);
void mp_buffer_free(struct mp_buffer *self);

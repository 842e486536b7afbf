// A queue of bytes. A zeroed one is empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>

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

// Room for `size` more bytes, or NULL. They count once they are added to `end`, and those already written there
// survive a call for more room.
char *mp_buffer_reserve(struct mp_buffer *self, size_t size);

bool mp_buffer_append(struct mp_buffer *self, const void *bytes, size_t size);
void mp_buffer_consume(struct mp_buffer *self, size_t size);
void mp_buffer_free(struct mp_buffer *self);

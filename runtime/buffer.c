// Growing and draining a queue of bytes.
#include "runtime/buffer.h"

#include <stdlib.h>
#include <string.h>

#define SMALLEST 1024

char *mp_buffer_grow(struct mp_buffer *self, size_t size) {
  // Moving only once half has been consumed keeps the cost of a slow reader linear.
  size_t held = mp_buffer_size(self);
  if (self->data && self->start > 0 && self->start >= held) {
    memmove(self->data, self->data + self->start, self->capacity - self->start);
    self->start = 0;
    self->end = held;
  }
  size_t capacity = self->capacity > 0 ? self->capacity : SMALLEST;
  while (capacity - self->end < size) {
    capacity *= 2;
  }
  if (capacity != self->capacity) {
    char *larger = realloc(self->data, capacity);
    if (!larger) {
      return NULL;
    }
    self->data = larger;
    self->capacity = capacity;
  }
  return self->data + self->end;
}

void mp_buffer_consume(struct mp_buffer *self, size_t size) {
  self->start += size;
  if (self->start == self->end) {
    self->start = self->end = 0;
  }
}

void mp_buffer_free(struct mp_buffer *self) {
  free(self->data);
  *self = (struct mp_buffer){0};
}

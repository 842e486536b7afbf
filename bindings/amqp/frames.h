// Turns the bytes that a broker sends into the events of moonpost.AmqpSocket. It does no I/O.
#pragma once

#include "bindings/amqp/codec.h"
#include "runtime/buffer.h"

#define MP_FRAME_HEAD 7
#define MP_FRAME_OVERHEAD 8
// Class, weight and body size, which come before the properties.
#define MP_CONTENT_HEAD 12
// Brokers exceed the agreed frame size when `x-death` grows a header that was already full.
#define MP_MAX_FRAME ((size_t)1 << 20)

struct mp_message;

// A zeroed one is ready for use.
struct mp_frames {
  struct mp_message *messages; // Those still arriving, at most one a channel, and spare ones.
  struct mp_conversion conversion;
  const char *error; // The stream is beyond repair.
};

// Consumes frames up to the next event, pushes it and gives the number of its values; or 0 if there is none.
// If Lua runs out of memory, the next call gives the same event.
int mp_frames_next(lua_State *L, struct mp_frames *self, struct mp_buffer *input);

void mp_frames_free(struct mp_frames *self);

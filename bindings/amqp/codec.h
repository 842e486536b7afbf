// What the parts of the AMQP binding share. rabbitmq-c serves as a codec only, since its own socket blocks.
#pragma once

#include "bindings/shared/value.h"

#if __has_include(<rabbitmq-c/amqp.h>)
#include <rabbitmq-c/amqp.h>
#include <rabbitmq-c/framing.h>
#else
#include <amqp.h>
#include <amqp_framing.h>
#endif

#define MP_SHORT_STRING 255

// Bytes that are being read. A read past the end gives nothing and sets `bad` for good.
struct mp_cursor {
  const unsigned char *at;
  size_t left;
  bool bad;
  bool too_deep; // Why it is bad.
};

static inline amqp_bytes_t mp_take(struct mp_cursor *cursor, size_t size) {
  if (cursor->bad || size > cursor->left) {
    cursor->bad = true;
    return (amqp_bytes_t){0};
  }
  amqp_bytes_t taken = {.len = size, .bytes = (void *)cursor->at};
  cursor->at += size;
  cursor->left -= size;
  return taken;
}

static inline uint64_t mp_take_number(struct mp_cursor *cursor, size_t width) {
  amqp_bytes_t taken = mp_take(cursor, width);
  uint64_t number = 0;
  for (size_t i = 0; i < taken.len; i++) {
    number = number << 8 | ((const unsigned char *)taken.bytes)[i];
  }
  return number;
}

// Takes as many bytes as a length of `width` bytes announces.
static inline amqp_bytes_t mp_take_sized(struct mp_cursor *cursor, size_t width) {
  return mp_take(cursor, mp_take_number(cursor, width));
}

// Takes a table after checking its form and its nesting. rabbitmq-c must be given no other: 0.11 recurses without end.
void mp_take_table(struct mp_cursor *cursor, int max_depth);

// One conversion between Lua and rabbitmq-c. The functions that take it raise, so they run under `mp_try`.
// What they read from Lua is not copied, and is good until Lua next allocates unless it is kept on the stack.
struct mp_conversion {
  amqp_pool_t pool;
  size_t size; // Of all that was read from Lua, once encoded.
  int max_depth;
  bool exact;
};

void mp_conversion_open(struct mp_conversion *self, int max_depth);
void mp_conversion_close(struct mp_conversion *self);

// Each reads the value on top of the stack.
amqp_table_t mp_to_table(lua_State *L, struct mp_conversion *self, const struct mp_path *path);
amqp_bytes_t mp_to_bytes(lua_State *L, size_t longest, const struct mp_path *path);
lua_Integer mp_to_integer(lua_State *L, lua_Integer lowest, lua_Integer highest, const struct mp_path *path);

void mp_push_table(lua_State *L, const struct mp_conversion *self, const amqp_table_t *table);
void mp_push_bytes(lua_State *L, amqp_bytes_t bytes);

// Raises for a status of rabbitmq-c's that is an error.
void mp_check_codec(lua_State *L, int status);

// Adds `typed` to the table on top of the stack.
void mp_add_typed(lua_State *L);

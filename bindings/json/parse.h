// Turns JSON text into a flat list of tokens. It knows no Lua, so no Lua error ever passes through its C++.
#pragma once

#include "runtime/buffer.h"

#include <stdint.h>

#define MP_FLOAT_TOO_LARGE "a number is too large for a float (send it as a string)"
// Strings are scanned a word at a time, and the last word may start at the end of the text.
#define MP_JSON_PADDING 8

enum mp_json_kind { MP_NULL, MP_FALSE, MP_TRUE, MP_NUMBER, MP_STRING, MP_ARRAY, MP_OBJECT };

// An array is followed by its `size` values, and an object by its `size` pairs of a string and a value.
// A string or a number is the `size` bytes at `offset` in the text. A number keeps the sender's digits.
struct mp_json_token {
  enum mp_json_kind kind;
  uint32_t offset, size;
};

struct mp_json_parse {
  char *text; // Followed by MP_JSON_PADDING NULs. Its strings are unescaped where they lie.
  size_t size;
  int max_depth;
  struct mp_buffer tokens; // For the caller to free.
  const char *reason;      // Why the text is refused: a format for `lua_pushfstring` that may take `max_depth`.
  size_t offset;           // Where the parser stopped.
};

// False if memory ran out. It does not check that strings are UTF-8.
bool mp_parse_json(struct mp_json_parse *self);

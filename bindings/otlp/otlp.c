// Writes a span, and lists of attributes, in OTLP's two forms. The Lua in worker/spans/ puts a request around them.
#include "bindings/json/json.h"
#include "bindings/native.h"
#include "bindings/system/traceparent.h"

#include <lauxlib.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// The arguments of `span`.
enum { CONTEXT = 1, PARENT, SHAPE, ATTRIBUTES, BEGAN, ENDED, ERROR, LINKS };
enum { TRACE_AT = 3, TRACE_DIGITS = 32, SPAN_AT = 36, SPAN_DIGITS = 16, USUAL_SIZE = 2048 };

// What does not fit is only counted, so that a second pass can have the room that it needs.
struct writer {
  char *bytes;
  size_t size, room;
  bool json;
};

static inline void put(struct writer *out, const void *bytes, size_t size) {
  if (out->size + size <= out->room) {
    memcpy(out->bytes + out->size, bytes, size);
  }
  out->size += size;
}

#define PUT(out, literal) put(out, literal, sizeof(literal) - 1)

static inline void put_byte(struct writer *out, unsigned value) {
  unsigned char byte = (unsigned char)value;
  put(out, &byte, 1);
}

// A collector refuses a whole request for one byte that is not UTF-8, so such a byte is spelt as \xNN.
static void put_text(struct writer *out, const char *text, size_t size) {
  for (size_t at = 0, step; at < size; at += step) {
    unsigned char byte = (unsigned char)text[at];
    step = byte < 0x80 ? mp_plain_span(text + at, size - at) : mp_character_size(text + at);
    if (step > 0) {
      put(out, text + at, step);
    } else {
      char spelt[8];
      const char *format = byte < 0x80 ? (out->json ? "\\u%04X" : "%c") : (out->json ? "\\\\x%02X" : "\\x%02X");
      put(out, spelt, (size_t)snprintf(spelt, sizeof spelt, format, byte));
      step = 1;
    }
  }
}

static const char *string_at(lua_State *L, int index, size_t least, size_t *size) {
  luaL_checktype(L, index, LUA_TSTRING);
  const char *text = lua_tolstring(L, index, size);
  luaL_argcheck(L, *size >= least, index, "is no trace context");
  return text;
}

// A context's `tracestate` is its second line.
static const char *state_of(const char *context, size_t size, size_t *state_size) {
  const char *state = context + MP_TRACEPARENT_SIZE + 1;
  const char *end = size > MP_TRACEPARENT_SIZE ? memchr(state, '\n', size - MP_TRACEPARENT_SIZE - 1) : NULL;
  *state_size = end ? (size_t)(end - state) : 0;
  return state;
}

// In whole microseconds, since a double holds no more of today's time.
static uint64_t nanoseconds(lua_State *L, int index) {
  lua_Number seconds = luaL_checknumber(L, index);
  return seconds > 0 && seconds < 9e9 ? (uint64_t)(seconds * 1e6) * 1000 : 0;
}

// Protobuf: a field begins with a byte that holds its number and its type. ------------------------------------------

static void put_varint(struct writer *out, uint64_t number) {
  for (; number >= 0x80; number >>= 7) {
    put_byte(out, (number & 0x7F) | 0x80);
  }
  put_byte(out, (unsigned)number);
}

// Returns where the field's content starts. One byte is kept for its length.
static inline size_t open_field(struct writer *out, unsigned number) {
  put_byte(out, number << 3 | 2);
  return ++out->size;
}

static inline void close_field(struct writer *out, size_t start) {
  size_t size = out->size - start, more = 0;
  for (size_t rest = size >> 7; rest > 0; rest >>= 7) {
    more++;
  }
  out->size += more;
  if (out->size <= out->room) {
    if (more > 0) {
      memmove(out->bytes + start + more, out->bytes + start, size);
    }
    put_varint(&(struct writer){.bytes = out->bytes + start - 1, .room = more + 1}, size);
  }
}

static void text_field(struct writer *out, unsigned number, const char *text, size_t size) {
  size_t start = open_field(out, number);
  put_text(out, text, size);
  close_field(out, start);
}

static inline void id_field(struct writer *out, unsigned number, const char *digits, size_t count) {
  unsigned char field[2 + TRACE_DIGITS / 2] = {(unsigned char)(number << 3 | 2), (unsigned char)(count / 2)};
  for (size_t i = 0; i < count / 2; i++) {
    unsigned char high = (unsigned char)digits[2 * i], low = (unsigned char)digits[2 * i + 1];
    field[2 + i] = (unsigned char)((high + 9 * (high >> 6)) << 4 | ((low + 9 * (low >> 6)) & 15));
  }
  put(out, field, 2 + count / 2);
}

static void time_field(struct writer *out, unsigned number, uint64_t time) {
  unsigned char field[1 + sizeof time] = {(unsigned char)(number << 3 | 1)};
  for (size_t i = 0; i < sizeof time; i++) {
    field[1 + i] = (unsigned char)(time >> 8 * i);
  }
  put(out, field, sizeof field);
}

// The name and the value are on top of the stack.
static void protobuf_attribute(lua_State *L, struct writer *out, unsigned number) {
  size_t size, pair = open_field(out, number);
  const char *text = string_at(L, -2, 0, &size);
  text_field(out, 1, text, size);
  size_t value = open_field(out, 2);
  if (lua_isboolean(L, -1)) {
    PUT(out, "\x10\x01");
  } else if (lua_isinteger(L, -1)) {
    PUT(out, "\x18");
    put_varint(out, (uint64_t)lua_tointeger(L, -1));
  } else {
    text = string_at(L, -1, 0, &size);
    text_field(out, 1, text, size);
  }
  close_field(out, value);
  close_field(out, pair);
}

// JSON: ids are in hex, and 64-bit integers are strings. ------------------------------------------------------------

static void put_decimal(struct writer *out, uint64_t number) {
  char digits[20], *first = digits + sizeof digits;
  do {
    *--first = (char)('0' + number % 10);
  } while (number /= 10);
  put(out, first, (size_t)(digits + sizeof digits - first));
}

// The name and the value are on top of the stack.
static void json_attribute(lua_State *L, struct writer *out) {
  size_t size;
  const char *text = string_at(L, -2, 0, &size);
  PUT(out, ",{\"key\":\"");
  put_text(out, text, size);
  if (lua_isboolean(L, -1)) {
    PUT(out, "\",\"value\":{\"boolValue\":true}}");
    return;
  }
  if (lua_isinteger(L, -1)) {
    lua_Integer number = lua_tointeger(L, -1);
    PUT(out, "\",\"value\":{\"intValue\":\"");
    put(out, "-", number < 0);
    put_decimal(out, number < 0 ? 0 - (uint64_t)number : (uint64_t)number);
  } else {
    text = string_at(L, -1, 0, &size);
    PUT(out, "\",\"value\":{\"stringValue\":\"");
    put_text(out, text, size);
  }
  PUT(out, "\"}}");
}

// Both forms ---------------------------------------------------------------------------------------------------------

static void put_attributes(lua_State *L, struct writer *out, int list, unsigned field) {
  luaL_checktype(L, list, LUA_TTABLE);
  for (lua_Integer place = 1, count = (lua_Integer)lua_rawlen(L, list); place < count; place += 2) {
    lua_rawgeti(L, list, place);
    lua_rawgeti(L, list, place + 1);
    if (lua_toboolean(L, -1)) {
      out->json ? json_attribute(L, out) : protobuf_attribute(L, out, field);
    }
    lua_pop(L, 2);
  }
}

// The trace's id, the span's id and the trace's state, with which both a span and a link begin.
static void put_place(lua_State *L, struct writer *out, int index) {
  size_t size;
  const char *context = string_at(L, index, MP_TRACEPARENT_SIZE, &size), *state = state_of(context, size, &size);
  if (!out->json) {
    id_field(out, 1, context + TRACE_AT, TRACE_DIGITS);
    id_field(out, 2, context + SPAN_AT, SPAN_DIGITS);
    if (size > 0) {
      text_field(out, 3, state, size);
    }
    return;
  }
  PUT(out, "{\"traceId\":\"");
  put(out, context + TRACE_AT, TRACE_DIGITS);
  PUT(out, "\",\"spanId\":\"");
  put(out, context + SPAN_AT, SPAN_DIGITS);
  if (size > 0) {
    PUT(out, "\",\"traceState\":\"");
    put_text(out, state, size);
  }
  PUT(out, "\"");
}

static lua_Integer count_links(lua_State *L) {
  return lua_istable(L, LINKS) ? (lua_Integer)lua_rawlen(L, LINKS) : 0;
}

static void protobuf_span(lua_State *L, struct writer *out) {
  size_t size, span = open_field(out, 2);
  put_place(L, out, CONTEXT);
  if (lua_toboolean(L, PARENT)) {
    id_field(out, 4, string_at(L, PARENT, MP_TRACEPARENT_SIZE, &size) + SPAN_AT, SPAN_DIGITS);
  }
  const char *text = string_at(L, SHAPE, 0, &size);
  put(out, text, size);
  time_field(out, 7, nanoseconds(L, BEGAN));
  time_field(out, 8, nanoseconds(L, ENDED));
  put_attributes(L, out, ATTRIBUTES, 9);
  for (lua_Integer place = 1, count = count_links(L); place <= count; place++) {
    size_t link = open_field(out, 13);
    lua_rawgeti(L, LINKS, place);
    put_place(L, out, -1);
    lua_pop(L, 1);
    close_field(out, link);
  }
  if (lua_toboolean(L, ERROR)) {
    size_t status = open_field(out, 15);
    text = string_at(L, ERROR, 0, &size);
    text_field(out, 2, text, size);
    PUT(out, "\x18\x02");
    close_field(out, status);
  }
  close_field(out, span);
}

static void json_span(lua_State *L, struct writer *out) {
  size_t size;
  put_place(L, out, CONTEXT);
  if (lua_toboolean(L, PARENT)) {
    PUT(out, ",\"parentSpanId\":\"");
    put(out, string_at(L, PARENT, MP_TRACEPARENT_SIZE, &size) + SPAN_AT, SPAN_DIGITS);
    PUT(out, "\"");
  }
  const char *text = string_at(L, SHAPE, 0, &size);
  put(out, text, size);
  put_attributes(L, out, ATTRIBUTES, 0);
  for (lua_Integer place = 1, count = count_links(L); place <= count; place++) {
    place == 1 ? PUT(out, "],\"links\":[") : PUT(out, ",");
    lua_rawgeti(L, LINKS, place);
    put_place(L, out, -1);
    lua_pop(L, 1);
    PUT(out, "}");
  }
  PUT(out, "],\"startTimeUnixNano\":\"");
  put_decimal(out, nanoseconds(L, BEGAN));
  PUT(out, "\",\"endTimeUnixNano\":\"");
  put_decimal(out, nanoseconds(L, ENDED));
  if (lua_toboolean(L, ERROR)) {
    text = string_at(L, ERROR, 0, &size);
    PUT(out, "\",\"status\":{\"code\":2,\"message\":\"");
    put_text(out, text, size);
    PUT(out, "\"}}");
  } else {
    PUT(out, "\"}");
  }
}

static void list_of_attributes(lua_State *L, struct writer *out) {
  put_attributes(L, out, 1, (unsigned)luaL_optinteger(L, 2, 0));
}

static int push_written(lua_State *L, void (*write)(lua_State *L, struct writer *out), bool json) {
  char usual[USUAL_SIZE];
  struct writer out = {.bytes = usual, .room = sizeof usual, .json = json};
  lua_settop(L, LINKS);
  write(L, &out);
  // It is a loop because the allocation may run a finalizer, which could change a list.
  while (out.size > out.room) {
    lua_settop(L, LINKS);
    out = (struct writer){.bytes = lua_newuserdatauv(L, out.size, 0), .room = out.size, .json = json};
    write(L, &out);
  }
  lua_pushlstring(L, out.bytes, out.size);
  return 1;
}

static int otlp_protobuf_span(lua_State *L) {
  return push_written(L, protobuf_span, false);
}

static int otlp_protobuf_attributes(lua_State *L) {
  return push_written(L, list_of_attributes, false);
}

static int otlp_json_span(lua_State *L) {
  return push_written(L, json_span, true);
}

static int otlp_json_attributes(lua_State *L) {
  return push_written(L, list_of_attributes, true);
}

void mp_add_otlp(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"protobuf_span", otlp_protobuf_span},
      {"protobuf_attributes", otlp_protobuf_attributes},
      {"json_span", otlp_json_span},
      {"json_attributes", otlp_json_attributes},
      {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

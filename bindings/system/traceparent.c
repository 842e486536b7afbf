// W3C's `traceparent`, as in 00-<32 digits of the trace>-<16 of the span>-<2 of flags>.
#include "bindings/system/traceparent.h"

#include "bindings/native.h"

#include <lauxlib.h>
#include <limits.h>
#include <stdint.h>
#include <string.h>

enum { TRACE_BYTES = 16, SPAN_BYTES = 8, TRACE_AT = 3, SPAN_AT = 36, FLAGS_AT = 53 };
// Samplers read the last seven bytes of a trace's id as a random number.
#define RANDOM_BYTES 7

static inline bool is_hex(const char *text, size_t count) {
  unsigned char bad = 0;
  for (size_t i = 0; i < count; i++) {
    bad |= ((unsigned char)(text[i] - '0') > 9) & ((unsigned char)(text[i] - 'a') > 5);
  }
  return !bad;
}

static inline bool is_id(const char *text, size_t count) {
  return text[-1] == '-' && is_hex(text, count) && memcmp(text, "00000000000000000000000000000000", count) != 0;
}

bool mp_is_traceparent(const char *text, size_t size) {
  return size == MP_TRACEPARENT_SIZE && text[0] == '0' && text[1] == '0' &&
         is_id(text + TRACE_AT, (size_t)2 * TRACE_BYTES) && is_id(text + SPAN_AT, (size_t)2 * SPAN_BYTES) &&
         text[FLAGS_AT - 1] == '-' && is_hex(text + FLAGS_AT, 2);
}

static int native_is_traceparent(lua_State *L) {
  size_t size;
  const char *text = luaL_checklstring(L, 1, &size);
  lua_pushboolean(L, mp_is_traceparent(text, size));
  return 1;
}

static inline char digit(unsigned char value) {
  return (char)(value + (value > 9 ? 'a' - 10 : '0'));
}

static inline void spell(char *restrict text, const unsigned char *restrict bytes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    text[2 * i] = digit(bytes[i] >> 4);
    text[2 * i + 1] = digit(bytes[i] & 15);
  }
}

static int native_traceparents(lua_State *L) {
  size_t size;
  const unsigned char *bytes = (const unsigned char *)luaL_checklstring(L, 1, &size);
  lua_Integer threshold = luaL_checkinteger(L, 2);
  luaL_argcheck(L, size < INT_MAX, 1, "is too long");
  int count = (int)size / TRACE_BYTES;
  lua_createtable(L, count, 0);
  lua_newtable(L);
  for (int place = 1; place <= count; place++, bytes += TRACE_BYTES) {
    char text[] = "00-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-00";
    uint64_t chance = 0;
    for (int i = TRACE_BYTES - RANDOM_BYTES; i < TRACE_BYTES; i++) {
      chance = chance << 8 | bytes[i];
    }
    spell(text + TRACE_AT, bytes, TRACE_BYTES);
    memcpy(text + SPAN_AT, text + TRACE_AT, (size_t)2 * SPAN_BYTES);
    if ((lua_Integer)chance >= threshold) {
      text[FLAGS_AT + 1] = '1';
      lua_pushboolean(L, true);
      lua_rawseti(L, -2, place);
    }
    lua_pushlstring(L, text, MP_TRACEPARENT_SIZE);
    lua_rawseti(L, -3, place);
  }
  return 2;
}

void mp_add_traceparent(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"is_traceparent", native_is_traceparent},
      {"traceparents", native_traceparents},
      {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

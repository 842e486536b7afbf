// `native.amqp.write_records`: outgoing messages as outbox records. scripts/moonpost/message/envelope.lua reads them.
#include "bindings/native.h"

#include <lauxlib.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define FORMAT 1
#define TIME_WIDTH 6
#define LENGTH_WIDTH 4

enum { ENVELOPES = 1, EXTRAS, WITH_SIZES };

// The strings of a record, in order, each after its length. The body takes the rest.
static const struct field {
  const char *name; // The extras are not read from the envelope.
  int width;
  bool optional;
} FIELDS[] = {
    {"route", 1, true}, {"exchange", 1, false},   {"routing_key", 1, false},
    {NULL, 4, true},    {"properties", 4, false}, {"body", 0, false},
};
enum { COUNT = sizeof FIELDS / sizeof *FIELDS };

static char *put_number(char *at, uint64_t number, int width) {
  for (int i = width - 1; i >= 0; i--, number >>= 8) {
    at[i] = (char)number;
  }
  return at + width;
}

// Of the table on top of the stack; 0 if absent.
static uint64_t number_field(lua_State *L, const char *name, double scale, int width) {
  lua_getfield(L, -1, name);
  double number = floor(lua_tonumber(L, -1) * scale + 0.5);
  if (!(number >= 0 && number < (double)((uint64_t)1 << 8 * width))) {
    luaL_error(L, "`%s` does not fit in a record", name);
  }
  lua_pop(L, 1);
  return (uint64_t)number;
}

static size_t add_record(lua_State *L, luaL_Buffer *records, lua_Integer place) {
  int top = lua_gettop(L);
  luaL_argexpected(L, lua_rawgeti(L, ENVELOPES, place) == LUA_TTABLE, ENVELOPES, "list of envelopes");
  uint64_t attempts = number_field(L, "attempts", 1, 1);
  uint64_t milliseconds = number_field(L, "at", 1000, TIME_WIDTH);
  const char *texts[COUNT];
  size_t sizes[COUNT];
  size_t total = 2 + TIME_WIDTH;
  for (int i = 0; i < COUNT; i++) {
    int type = FIELDS[i].name ? lua_getfield(L, top + 1, FIELDS[i].name) : lua_rawgeti(L, EXTRAS, place);
    sizes[i] = 0;
    texts[i] = type == LUA_TSTRING ? lua_tolstring(L, -1, &sizes[i]) : "";
    bool sound = type == LUA_TSTRING || (type == LUA_TNIL && FIELDS[i].optional);
    if (!sound || sizes[i] > (FIELDS[i].width == 1 ? UINT8_MAX : UINT32_MAX)) {
      luaL_error(L, "`%s` does not fit in a record", FIELDS[i].name ? FIELDS[i].name : "extras");
    }
    total += (size_t)FIELDS[i].width + sizes[i];
  }
  // A buffer needs the top of the stack. The arguments keep the strings alive.
  lua_settop(L, top);
  char *at = luaL_prepbuffsize(records, total);
  at = put_number(put_number(put_number(at, FORMAT, 1), attempts, 1), milliseconds, TIME_WIDTH);
  for (int i = 0; i < COUNT; i++) {
    at = mempcpy(put_number(at, sizes[i], FIELDS[i].width), texts[i], sizes[i]);
  }
  luaL_addsize(records, total);
  return total;
}

static int write_records(lua_State *L) {
  luaL_checktype(L, ENVELOPES, LUA_TTABLE);
  luaL_checktype(L, EXTRAS, LUA_TTABLE);
  lua_settop(L, WITH_SIZES);
  size_t count = lua_rawlen(L, ENVELOPES);
  char *sizes = lua_newuserdatauv(L, count * LENGTH_WIDTH, 0);
  luaL_Buffer records;
  luaL_buffinit(L, &records);
  for (size_t i = 0; i < count; i++) {
    put_number(sizes + i * LENGTH_WIDTH, add_record(L, &records, (lua_Integer)i + 1), LENGTH_WIDTH);
  }
  luaL_addlstring(&records, sizes, lua_toboolean(L, WITH_SIZES) ? count * LENGTH_WIDTH : 0);
  luaL_pushresult(&records);
  return 1;
}

void mp_add_records(lua_State *L) {
  lua_pushcfunction(L, write_records);
  lua_setfield(L, -2, "write_records");
}

// Null, lists, floats and paths, for the codecs. Tables are read raw, so encoding runs none of the user's code.
#include "bindings/shared/value.h"

#include <float.h>
#include <lauxlib.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHOWN_STEPS 8
#define SHOWN_KEY 40
#define MIXED "a table must have either the keys 1 to n, without gaps, or only string keys"

static const char LIST;

int mp_depth_argument(lua_State *L, int index) {
  lua_Integer depth = luaL_optinteger(L, index, MP_DEFAULT_DEPTH);
  luaL_argcheck(L, depth >= 0, index, "must not be negative");
  return depth > MP_MAX_DEPTH ? MP_MAX_DEPTH : (int)depth;
}

bool mp_is_null(lua_State *L, int index) {
  return lua_islightuserdata(L, index) && !lua_touserdata(L, index);
}

void mp_push_null(lua_State *L) {
  lua_pushlightuserdata(L, NULL);
}

void mp_push_list(lua_State *L, int size) {
  lua_createtable(L, size, 0);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &LIST);
  lua_setmetatable(L, -2);
}

bool mp_has_mark(lua_State *L, int index, const void *key) {
  if (!lua_getmetatable(L, index)) {
    return false;
  }
  lua_rawgetp(L, LUA_REGISTRYINDEX, key);
  bool marked = lua_rawequal(L, -1, -2);
  lua_pop(L, 2);
  return marked;
}

void mp_make_mark(lua_State *L, const void *key, const char *name) {
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TNIL) {
    lua_createtable(L, 0, 1);
    lua_pushstring(L, name);
    lua_setfield(L, -2, "__name");
    lua_rawsetp(L, LUA_REGISTRYINDEX, key);
  }
  lua_pop(L, 1);
}

lua_Integer mp_list_length(lua_State *L, int index, const struct mp_path *path) {
  index = lua_absindex(L, index);
  lua_Integer count = 0;
  lua_Integer highest = 0;
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    if (count == 0 && lua_type(L, -2) == LUA_TSTRING && !mp_has_mark(L, index, &LIST)) {
      lua_pop(L, 2);
      return -1;
    }
    lua_Integer key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (key < 1) {
      mp_refuse(L, path, MIXED);
    }
    highest = key > highest ? key : highest;
    count++;
  }
  if (highest != count) {
    mp_refuse(L, path, MIXED " (fill a gap with json.null)");
  }
  return count > 0 || mp_has_mark(L, index, &LIST) ? count : -1;
}

const char *mp_name(lua_State *L, int index, size_t *size, const struct mp_path *path) {
  if (lua_type(L, index) != LUA_TSTRING) {
    mp_refuse(L, path, MIXED);
  }
  return lua_tolstring(L, index, size);
}

void mp_descend(lua_State *L, int depth, int limit, const struct mp_path *path) {
  if (depth > limit) {
    mp_refuse(L, path, "nested more than %d deep (does a table hold itself?)", limit);
  }
  luaL_checkstack(L, 8, NULL);
}

// Adds the first steps, in plain ASCII whatever the keys hold, and gives the number of all steps.
static int add_path(luaL_Buffer *text, const struct mp_path *path) {
  int step = path->parent ? add_path(text, path->parent) + 1 : 0;
  if (step == SHOWN_STEPS) {
    luaL_addstring(text, "...");
  } else if (step < SHOWN_STEPS && path->key) {
    luaL_addstring(text, step > 0 ? "." : "");
    for (int i = 0; i < SHOWN_KEY && path->key[i]; i++) {
      luaL_addchar(text, path->key[i] >= ' ' && path->key[i] <= '~' ? path->key[i] : '?');
    }
  } else if (step < SHOWN_STEPS) {
    lua_pushfstring(text->L, "[%I]", path->index);
    luaL_addvalue(text);
  }
  return step;
}

void mp_refuse(lua_State *L, const struct mp_path *path, const char *format, ...) {
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  luaL_Buffer text;
  luaL_buffinit(L, &text);
  add_path(&text, path);
  luaL_addstring(&text, ": ");
  va_list arguments;
  va_start(arguments, format);
  lua_pushvfstring(L, format, arguments);
  va_end(arguments);
  luaL_addvalue(&text);
  luaL_pushresult(&text);
  lua_error(L);
  abort();
}

char *mp_spell_integer(lua_Integer number, char *end) {
  lua_Unsigned rest = number < 0 ? 0 - (lua_Unsigned)number : (lua_Unsigned)number;
  do {
    *--end = (char)('0' + rest % 10);
    rest /= 10;
  } while (rest > 0);
  if (number < 0) {
    *--end = '-';
  }
  return end;
}

// Amounts such as 199.99 are spelled without the cost of printf and strtod.
static const char *spell_amount(double number, char *text) {
  double millionths = round(fabs(number) * 1e6);
  if (!(millionths >= 100 && millionths < 1e15 && millionths / 1e6 == fabs(number))) {
    return NULL;
  }
  char *at = text + MP_NUMBER_SIZE - 1;
  *at = '\0';
  long long digits = (long long)millionths;
  int places = 6;
  for (; places > 1 && digits % 10 == 0; places--) {
    digits /= 10;
  }
  for (; digits > 0 || places >= 0; digits /= 10) {
    *--at = (char)('0' + digits % 10);
    if (--places == 0) {
      *--at = '.';
    }
  }
  if (number < 0) {
    *--at = '-';
  }
  return at;
}

const char *mp_spell_float(double number, char text[MP_NUMBER_SIZE]) {
  const char *amount = spell_amount(number, text);
  if (amount) {
    return amount;
  }
  int length = 0;
  for (int digits = fabs(number) < DBL_MIN ? 1 : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
    length = snprintf(text, MP_NUMBER_SIZE, "%.*g", digits, number);
    if (strtod(text, NULL) == number) {
      break;
    }
  }
  char *mark = text + strspn(text, "-0123456789");
  if (*mark == '\0') {
    memcpy(text + length, ".0", sizeof ".0");
  } else if (*mark == ',') {
    *mark = '.'; // After os.setlocale.
  }
  return text;
}

static int json_array(lua_State *L) {
  if (lua_isnoneornil(L, 1)) {
    mp_push_list(L, 0);
    return 1;
  }
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_argcheck(L, mp_has_mark(L, 1, &LIST) || !lua_getmetatable(L, 1), 1, "has a metatable of its own");
  lua_settop(L, 1);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &LIST);
  lua_setmetatable(L, 1);
  return 1;
}

void mp_add_values(lua_State *L) {
  mp_make_mark(L, &LIST, "json.array");
  lua_pushcfunction(L, json_array);
  lua_setfield(L, -2, "array");
  mp_push_null(L);
  lua_setfield(L, -2, "null");
}

// Closable objects, checked strings and failures.
#include "bindings/shared/object.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void mp_class(lua_State *L, const char *name, const luaL_Reg *methods) {
  luaL_newmetatable(L, name);
  lua_newtable(L);
  lua_pushvalue(L, -2);
  luaL_setfuncs(L, methods, 1);
  lua_getfield(L, -1, "close");
  lua_setfield(L, -3, "__gc");
  lua_getfield(L, -1, "close");
  lua_setfield(L, -3, "__close");
  lua_setfield(L, -2, "__index");
  lua_pop(L, 1);
}

void *mp_object(lua_State *L, const char *name, size_t size, int user_values) {
  void *object = memset(lua_newuserdatauv(L, size, user_values), 0, size);
  luaL_setmetatable(L, name);
  return object;
}

// Each method has its class's metatable as an upvalue, which spares a look-up by name in every call.
void *mp_self(lua_State *L, const char *name) {
  void *object = lua_touserdata(L, 1);
  if (!object || !lua_getmetatable(L, 1) || !lua_rawequal(L, -1, lua_upvalueindex(1))) {
    luaL_typeerror(L, 1, name);
  }
  lua_pop(L, 1);
  return object;
}

const char *mp_check_text(lua_State *L, int index) {
  size_t size;
  const char *text = luaL_checklstring(L, index, &size);
  luaL_argcheck(L, strlen(text) == size, index, "must not hold a NUL byte");
  return text;
}

const char *mp_text_field(lua_State *L, int index, const char *name) {
  size_t size = 0;
  int type = lua_getfield(L, index, name);
  const char *text = type == LUA_TSTRING ? lua_tolstring(L, -1, &size) : NULL;
  if (type != LUA_TNIL && (!text || strlen(text) != size)) {
    luaL_error(L, "%s must be a string without a NUL byte", name);
  }
  lua_pop(L, 1);
  return text;
}

int mp_fail(lua_State *L, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  lua_pushnil(L);
  lua_pushvfstring(L, format, arguments);
  va_end(arguments);
  return 2;
}

int mp_try(lua_State *L, lua_CFunction body, void *context, int argument) {
  lua_pushcfunction(L, body);
  lua_pushlightuserdata(L, context);
  lua_pushvalue(L, argument);
  return lua_pcall(L, 2, 1, 0);
}

int mp_outcome(lua_State *L, int status) {
  if (status == LUA_OK) {
    return 1;
  }
  if (status == LUA_ERRMEM) {
    mp_no_memory(L);
  }
  lua_pushnil(L);
  lua_insert(L, -2);
  return 2;
}

void mp_no_memory(lua_State *L) {
  lua_pushliteral(L, "not enough memory");
  lua_error(L);
  abort();
}

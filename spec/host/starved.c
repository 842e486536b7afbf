// Runs a Lua file on a host whose allocations can be made to fail. The linker sends Lua's and our own through here.
#include "bindings/host.h"
#include "runtime/state.h"
#include "spec/fuzz/frames.h"

#include <errno.h>
#include <lauxlib.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

// Allocations on worker threads count too.
static _Atomic lua_Integer made, first_failure, last_failure;

static bool refused(void) {
  lua_Integer number = ++made;
  if (number < first_failure || number > last_failure) {
    return false;
  }
  errno = ENOMEM;
  return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names.
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *block, size_t size);

void *__wrap_malloc(size_t size) {
  return refused() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
  return refused() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *block, size_t size) {
  return refused() ? NULL : __real_realloc(block, size);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// `starve(first, last, fn)` fails those allocations of `fn`. It gives how many were asked for, and what pcall would.
static int starve(lua_State *L) {
  made = 0;
  first_failure = luaL_checkinteger(L, 1);
  last_failure = luaL_checkinteger(L, 2);
  int status = lua_pcall(L, 0, 1, 0);
  last_failure = 0;
  lua_pushinteger(L, made);
  lua_pushboolean(L, status == LUA_OK);
  lua_pushvalue(L, -3);
  return 3;
}

int main(int argc, char **argv) {
  lua_State *L = argc > 1 ? mp_state_new() : NULL;
  if (!L) {
    return EXIT_FAILURE;
  }
  mp_state_prepare(L);
  mp_preload_bindings(L);
  add_frames(L);
  lua_register(L, "starve", starve);
  int status = luaL_loadfile(L, argv[1]);
  for (int i = 2; i < argc && status == LUA_OK; i++) {
    lua_pushstring(L, argv[i]);
  }
  if (status != LUA_OK || (status = lua_pcall(L, argc - 2, 0, 0)) != LUA_OK) {
    fprintf(stderr, "%s\n", lua_tostring(L, -1));
  }
  lua_close(L);
  return status == LUA_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

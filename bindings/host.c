// The core of `moonpost.host`: time, randomness, waiting and the log.
#include "bindings/host.h"

#include "bindings/native.h"
#include "runtime/log.h"
#include "runtime/loop.h"

#include <errno.h>
#include <lauxlib.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_WAIT 86400.0

static int push_clock(lua_State *L, clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  lua_pushnumber(L, (double)time.tv_sec + (double)time.tv_nsec * 1e-9);
  return 1;
}

static int host_now(lua_State *L) {
  return push_clock(L, CLOCK_MONOTONIC);
}

static int host_time(lua_State *L) {
  return push_clock(L, CLOCK_REALTIME);
}

// Bytes are drawn from the kernel a page at a time, so that an id costs no system call.
static int host_random(lua_State *L) {
  static char stock[4096];
  static size_t left;
  lua_Integer count = luaL_checkinteger(L, 1);
  luaL_argcheck(L, count >= 0, 1, "must not be negative");
  luaL_Buffer bytes;
  luaL_buffinit(L, &bytes);
  for (size_t wanted = (size_t)count; wanted > 0;) {
    if (left == 0) {
      ssize_t got = getrandom(stock, sizeof stock, 0);
      if (got < 0 && errno != EINTR) {
        return luaL_error(L, "no random bytes: %s", strerror(errno));
      }
      left = got < 0 ? 0 : (size_t)got;
    }
    size_t part = wanted < left ? wanted : left;
    left -= part;
    wanted -= part;
    luaL_addlstring(&bytes, stock + left, part);
  }
  luaL_pushresult(&bytes);
  return 1;
}

static int host_wait(lua_State *L) {
  double seconds = luaL_checknumber(L, 1);
  mp_wait(seconds > LONGEST_WAIT ? LONGEST_WAIT : seconds);
  return 0;
}

static int host_ready(lua_State *L) {
  struct mp_source *source = mp_next_ready();
  if (source) {
    lua_pushinteger(L, source->id);
  } else {
    lua_pushnil(L);
  }
  return 1;
}

static int host_log(lua_State *L) {
  size_t size;
  const char *line = luaL_checklstring(L, 1, &size);
  mp_log(line, size);
  return 0;
}

static int host_getenv(lua_State *L) {
  lua_pushstring(L, getenv(luaL_checkstring(L, 1)));
  return 1;
}

static int open_host(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"now", host_now},     {"time", host_time}, {"random", host_random}, {"wait", host_wait},
      {"ready", host_ready}, {"log", host_log},   {"getenv", host_getenv}, {NULL, NULL},
  };
  luaL_newlib(L, functions);

  char name[HOST_NAME_MAX + 1] = "";
  lua_pushstring(L, gethostname(name, sizeof name - 1) == 0 ? name : "localhost");
  lua_setfield(L, -2, "hostname");
  lua_pushinteger(L, getpid());
  lua_setfield(L, -2, "pid");

#define MP_BINDING(name)                                                                                               \
  lua_pushcfunction(L, mp_open_##name);                                                                                \
  lua_call(L, 0, 1);                                                                                                   \
  lua_setfield(L, -2, #name);
#include "bindings/registry.h"
#undef MP_BINDING
  return 1;
}

void mp_preload_bindings(lua_State *L) {
  static const luaL_Reg modules[] = {
      {"moonpost.host", open_host}, {"moonpost.native", luaopen_moonpost_native}, {NULL, NULL}};
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
  luaL_setfuncs(L, modules, 0);
  lua_pop(L, 1);
}

// The program: one protected call of the command line, which is written in Lua.
#include "bindings/host.h"
#include "runtime/log.h"
#include "runtime/memory.h"
#include "runtime/state.h"

#include <fcntl.h>
#include <lauxlib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define DESCRIPTORS 8192
// Child processes inherit the limit, and some size their tables by it.
#define MOST_DESCRIPTORS 65536

static int add_traceback(lua_State *L) {
  luaL_traceback(L, L, luaL_tolstring(L, 1, NULL), 1);
  return 1;
}

static void require(lua_State *L, const char *name) {
  lua_getglobal(L, "require");
  lua_pushstring(L, name);
  lua_call(L, 1, 1);
}

static int run(lua_State *L) {
  int count = (int)lua_tointeger(L, 1);
  char **words = lua_touserdata(L, 2);
  mp_state_prepare(L);
  mp_preload_bindings(L);
  require(L, "moonpost.cli");
  lua_getfield(L, -1, "main");
  require(L, "moonpost.host");
  lua_createtable(L, count, 0);
  for (int i = 1; i < count; i++) {
    lua_pushstring(L, words[i]);
    lua_rawseti(L, -2, i);
  }
  lua_call(L, 2, 1);
  return 1;
}

// The usual soft limit of 1,024 is for programs that call select(), which we do not.
static void allow_descriptors(void) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < MOST_DESCRIPTORS) {
    limit.rlim_cur = limit.rlim_max < MOST_DESCRIPTORS ? limit.rlim_max : MOST_DESCRIPTORS;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// Once a process has threads, Linux stalls it for tens of milliseconds each time that its table of descriptors grows.
static void reserve_descriptors(void) {
  long allowed = sysconf(_SC_OPEN_MAX);
  int highest = fcntl(STDERR_FILENO, F_DUPFD, (int)(allowed < DESCRIPTORS ? allowed : DESCRIPTORS) - 1);
  if (highest >= 0) {
    close(highest);
  }
}

int main(int argc, char **argv) {
  allow_descriptors();
  reserve_descriptors();
  mp_use_slabs();
  lua_State *L = mp_state_new();
  if (!L) {
    perror("moonpost: cannot start");
    return EXIT_FAILURE;
  }
  lua_pushcfunction(L, add_traceback);
  lua_pushcfunction(L, run);
  lua_pushinteger(L, argc);
  lua_pushlightuserdata(L, argv);
  int status = EXIT_FAILURE;
  if (lua_pcall(L, 2, 1, 1) == LUA_OK) {
    status = (int)lua_tointeger(L, -1);
  } else {
    const char *parts[] = {"moonpost: ", lua_tostring(L, -1), "\n"};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
      mp_log(parts[i], strlen(parts[i]));
    }
  }
  lua_close(L);
  return status;
}

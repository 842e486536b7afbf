// The Lua state and what it finds in `package`.
#include "runtime/state.h"

#include "runtime/loop.h"
#include "runtime/memory.h"
#include "runtime/paths.h"
#include "runtime/thread.h"

#include <fcntl.h>
#include <lauxlib.h>
#include <lualib.h>
#include <openssl/crypto.h>
#include <signal.h>
#include <unistd.h>

// A collection starts when the heap has grown to this percentage of what the last one left. Lua's own 200 costs a
// seventh more memory at the peak, and saves about 3% of the CPU.
#define COLLECT_AT 160

// If a standard descriptor were closed, a socket would take its number and get the log written into it.
static bool fill_standard_descriptors(void) {
  for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
    if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) != descriptor) {
      return false;
    }
  }
  return true;
}

lua_State *mp_state_new(void) {
  if (signal(SIGPIPE, SIG_IGN) == SIG_ERR || !fill_standard_descriptors() || !mp_loop_open()) {
    return NULL;
  }
  mp_threads_open();
  // Worker threads may still be in OpenSSL when the process exits, so it must not tear itself down then.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
  return lua_newstate(mp_allocate, NULL);
}

void mp_state_prepare(lua_State *L) {
  struct mp_paths paths;
  if (!mp_find_paths(&paths)) {
    luaL_error(L, "cannot find share/lua/5.4/moonpost under the program's prefix (install it again)");
  }
  luaL_openlibs(L);
  lua_gc(L, LUA_GCINC, COLLECT_AT, 0, 0);

  lua_getglobal(L, LUA_LOADLIBNAME);
  lua_pushfstring(L, "%s/?.lua;%s/?/init.lua;", paths.scripts, paths.scripts);
  lua_getfield(L, -2, "path");
  lua_concat(L, 2);
  lua_setfield(L, -2, "path");
  lua_pop(L, 1);
}

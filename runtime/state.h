// Sets up the process and its one Lua state.
#pragma once

#include <lua.h>

// Ignores SIGPIPE, opens the loop, and makes an empty state on the counting allocator. NULL if that fails.
lua_State *mp_state_new(void);

// Opens Lua's libraries and puts the scripts first on the path. It may raise.
void mp_state_prepare(lua_State *L);

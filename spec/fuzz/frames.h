// The frame splitter without a socket, for the fuzzer and for the specs that fail allocations.
#pragma once

#include <lua.h>

// Sets the global `frames(bytes, step)`. It feeds `step` bytes at a time, and gives the events and any error.
void add_frames(lua_State *L);

// The `moonpost.native` module and its parts. Its contract is scripts/moonpost/types/native.lua.
#pragma once

#include <lua.h>

__attribute__((visibility("default"))) int luaopen_moonpost_native(lua_State *L);

// The `moonpost.host` module and the openers of its parts. Its contract is scripts/moonpost/types/host.lua.
#pragma once

#include <lua.h>

// Lets `require` find `moonpost.host` and `moonpost.native`.
void mp_preload_bindings(lua_State *L);

#define MP_BINDING(name) int mp_open_##name(lua_State *L);
#include "bindings/registry.h"
#undef MP_BINDING

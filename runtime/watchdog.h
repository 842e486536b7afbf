// Stops users' code that holds the CPU. Its contract is moonpost.Watchdog in scripts/moonpost/types/native.lua.
#pragma once

#include <lua.h>
#include <stdbool.h>

void mp_push_watchdog(lua_State *L);

// Whether users' code is running.
bool mp_watchdog_entered(void);

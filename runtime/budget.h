// A memory limit for each of the test kit's workers. Its contract is moonpost.Budget in types/native.lua.
#pragma once

#include <lua.h>

// Pushes the function that makes a budget.
void mp_push_budget_maker(lua_State *L);

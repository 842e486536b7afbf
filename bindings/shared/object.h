// What all bindings share: closable objects, strings for C, and the two ways to fail.
//
// Any Lua call may raise for lack of memory. So make the object first and the resource after it, keep every
// resource in the object, and let `close` cope with an object that is half made.
#pragma once

#include <lauxlib.h>
#include <lua.h>

// Registers a metatable. Its method "close", which must be idempotent, also serves as `__gc` and `__close`.
void mp_class(lua_State *L, const char *name, const luaL_Reg *methods);

// Pushes a zeroed object of a class, with room for `user_values` Lua values.
void *mp_object(lua_State *L, const char *name, size_t size, int user_values);

// The object that a method was called on. Only the methods given to `mp_class` may use it.
void *mp_self(lua_State *L, const char *name);

// The string at `index`, which must hold no NUL: C would read it as a shorter one.
const char *mp_check_text(lua_State *L, int index);

// Such a string in a field of the table at `index`, or NULL if it is nil. It lives as long as the table holds it.
const char *mp_text_field(lua_State *L, int index, const char *name);

// Pushes `nil, reason` and gives 2. The format is that of `lua_pushfstring`.
int mp_fail(lua_State *L, const char *format, ...);

// For work that holds C memory for the length of one call. Runs `body` under protection, with `context` at index 1
// and the value at `argument` at index 2; it gives one result, or refuses bad input with `luaL_error`.
// Release the memory, then pass the status to `mp_outcome`.
int mp_try(lua_State *L, lua_CFunction body, void *context, int argument);

// Gives 1 for the result or 2 for `nil, reason`, and raises a lack of memory again.
int mp_outcome(lua_State *L, int status);

// Raises what Lua raises when memory runs out.
_Noreturn void mp_no_memory(lua_State *L);

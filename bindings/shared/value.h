// What JSON and AMQP headers agree on about Lua values: null, lists, nesting, and how to name a bad one.
#pragma once

#include <lua.h>
#include <stdbool.h>

#define MP_DEFAULT_DEPTH 64
// Our libraries recurse, so no setting lifts nesting past this.
#define MP_MAX_DEPTH 1000

// Where a value sits: under `key`, or else at `index`, of its parent. The top has no parent, and its key is its name.
struct mp_path {
  const struct mp_path *parent;
  const char *key;
  lua_Integer index;
};

// Adds `null` and `array` to the table on top of the stack.
void mp_add_values(lua_State *L);

// The optional nesting limit at `index`.
int mp_depth_argument(lua_State *L, int index);

bool mp_is_null(lua_State *L, int index);
void mp_push_null(lua_State *L);

// Pushes a table that stays a list when it is empty.
void mp_push_list(lua_State *L, int size);

// Whether the metatable of the value at `index` is the one that the registry holds under the address `key`.
bool mp_has_mark(lua_State *L, int index, const void *key);

// Makes that metatable unless it exists.
void mp_make_mark(lua_State *L, const void *key, const char *name);

// The length of the table at `index` if it is a list, or -1 if it has names. A table that is neither is refused.
lua_Integer mp_list_length(lua_State *L, int index, const struct mp_path *path);

// The key at `index`, met while walking a table with names.
const char *mp_name(lua_State *L, int index, size_t *size, const struct mp_path *path);

// Refuses a table that lies deeper than `limit`, and otherwise makes room on the stack for walking it.
void mp_descend(lua_State *L, int depth, int limit, const struct mp_path *path);

#define MP_NUMBER_SIZE 32

// Spells a number backwards from `end`, without a NUL, and gives where it starts.
char *mp_spell_integer(lua_Integer number, char *end);

// The fewest digits that read back as the same float, somewhere in `text`.
const char *mp_spell_float(double number, char text[MP_NUMBER_SIZE]);

// Raises "path: reason". The format is that of `lua_pushfstring`.
_Noreturn void mp_refuse(lua_State *L, const struct mp_path *path, const char *format, ...);

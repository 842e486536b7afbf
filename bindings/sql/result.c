// A result's cells lie one after another in a buffer: a size, the bytes and a NUL. The columns come first, each as a
// cell that holds its kind and then its name.
#include "bindings/sql/result.h"

#include <lauxlib.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NULL_SIZE SIZE_MAX
// Roughly what Lua spends on a field, so that the limit also bounds a result of many small cells.
#define CELL_COST 48

static char *reserve(struct mp_sql_result *result, size_t size, size_t recorded_size) {
  size_t needed = result->size + sizeof size + size + 1;
  result->cost += size + CELL_COST;
  result->over_limit |= result->cost > result->limit;
  if (!result->over_limit && needed > result->capacity) {
    char *data = realloc(result->data, needed + needed / 2);
    result->over_limit = data == NULL;
    if (data) {
      result->data = data;
      result->capacity = needed + needed / 2;
    }
  }
  if (result->over_limit) {
    return NULL;
  }
  char *cell = result->data + result->size;
  memcpy(cell, &recorded_size, sizeof size);
  cell[sizeof size + size] = '\0';
  result->size = needed;
  return cell + sizeof size;
}

void mp_sql_add_column(struct mp_sql_result *result, const char *name, enum mp_sql_column kind) {
  size_t size = strlen(name) + 1;
  char *cell = reserve(result, size, size);
  if (cell) {
    cell[0] = (char)kind;
    memcpy(cell + 1, name, size);
    result->columns++;
  }
}

char *mp_sql_reserve_cell(struct mp_sql_result *result, size_t size) {
  result->cells++;
  return reserve(result, size, size);
}

void mp_sql_add_cell(struct mp_sql_result *result, const char *bytes, size_t size) {
  result->cells++;
  char *cell = bytes ? reserve(result, size, size) : reserve(result, 0, NULL_SIZE);
  if (cell && bytes) {
    memcpy(cell, bytes, size);
  }
}

void mp_sql_refuse(struct mp_sql_result *result, const char *message, const char *sqlstate) {
  result->refused = true;
  snprintf(result->message, sizeof result->message, "%s", message);
  snprintf(result->sqlstate, sizeof result->sqlstate, "%s", sqlstate);
}

// Gives the bytes of the cell at `*cursor`, or NULL for NULL, and moves on to the next.
static const char *take_cell(const char **cursor, size_t *size) {
  memcpy(size, *cursor, sizeof *size);
  const char *bytes = *cursor + sizeof *size;
  *cursor = bytes + (*size == NULL_SIZE ? 0 : *size) + 1;
  return *size == NULL_SIZE ? NULL : bytes;
}

// An unsigned number that Lua's integers cannot hold keeps its digits, as a string.
static void push_integer(lua_State *L, const char *digits) {
  if (lua_stringtonumber(L, digits) != 0) {
    if (lua_isinteger(L, -1)) {
      return;
    }
    lua_pop(L, 1);
  }
  lua_pushstring(L, digits);
}

// Lua reads a point whatever the locale is, and C reads "NaN" and "Infinity".
static void push_float(lua_State *L, const char *digits) {
  int is_number = 0;
  lua_pushstring(L, digits);
  lua_Number number = lua_tonumberx(L, -1, &is_number);
  lua_pop(L, 1);
  lua_pushnumber(L, is_number ? number : strtod(digits, NULL));
}

static void push_cell(lua_State *L, enum mp_sql_column kind, const char *bytes, size_t size) {
  lua_Unsigned bits = 0;
  switch (kind) {
  case MP_SQL_AS_INTEGER:
    push_integer(L, bytes);
    break;
  case MP_SQL_AS_FLOAT:
    push_float(L, bytes);
    break;
  case MP_SQL_AS_BOOLEAN:
    lua_pushboolean(L, bytes[0] == 't');
    break;
  case MP_SQL_AS_BITS:
    for (size_t i = 0; i < size; i++) {
      bits = bits << 8 | (unsigned char)bytes[i];
    }
    lua_pushinteger(L, (lua_Integer)bits);
    break;
  default:
    lua_pushlstring(L, bytes, size);
  }
}

static void push_rows(lua_State *L, const struct mp_sql_result *result) {
  int rows = result->columns > 0 ? (int)(result->cells / (size_t)result->columns) : 0;
  int names = lua_gettop(L) + 1;
  const char *cursor = result->data;
  size_t size;
  luaL_checkstack(L, result->columns + LUA_MINSTACK, "too many columns");
  for (int column = 0; column < result->columns; column++) {
    lua_pushstring(L, take_cell(&cursor, &size) + 1);
  }
  lua_createtable(L, rows, 0);
  for (int row = 1; row <= rows; row++) {
    const char *heading = result->data;
    lua_createtable(L, 0, result->columns);
    for (int column = 0; column < result->columns; column++) {
      enum mp_sql_column kind = (enum mp_sql_column)take_cell(&heading, &size)[0];
      const char *bytes = take_cell(&cursor, &size);
      if (bytes) {
        lua_pushvalue(L, names + column);
        push_cell(L, kind, bytes, size);
        lua_rawset(L, -3);
      }
    }
    lua_rawseti(L, -2, row);
  }
  lua_insert(L, names);
  lua_settop(L, names);
}

void mp_sql_push_result(lua_State *L, const struct mp_sql_result *result) {
  lua_createtable(L, 0, 4);
  push_rows(L, result);
  lua_setfield(L, -2, "rows");
  lua_pushinteger(L, result->count);
  lua_setfield(L, -2, "count");
  lua_pushboolean(L, result->in_transaction);
  lua_setfield(L, -2, "in_transaction");
  if (result->insert_id != 0) {
    char digits[24];
    snprintf(digits, sizeof digits, "%llu", result->insert_id);
    push_integer(L, digits);
    lua_setfield(L, -2, "insert_id");
  }
}

void mp_sql_clear_result(struct mp_sql_result *result) {
  free(result->data);
  *result = (struct mp_sql_result){0};
}

// A statement's answer, gathered outside Lua and within a limit. Any one thread may fill it.
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stddef.h>

#define MP_SQL_MESSAGE_SIZE 1024

// How a column's cells, which are all text or bytes here, become Lua values.
enum mp_sql_column { MP_SQL_AS_STRING, MP_SQL_AS_INTEGER, MP_SQL_AS_FLOAT, MP_SQL_AS_BOOLEAN, MP_SQL_AS_BITS };

// Zero it and set `limit`. Add every column, and then the cells row by row.
struct mp_sql_result {
  size_t limit;
  bool over_limit; // Or out of memory, if `cost` is within the limit.
  bool refused;
  bool in_transaction;
  long long count;
  unsigned long long insert_id;
  char message[MP_SQL_MESSAGE_SIZE];
  char sqlstate[6];
  unsigned int number; // MySQL's own code for a refusal; 0 on PostgreSQL.
  int columns;
  size_t cells, cost;
  char *data;
  size_t size, capacity;
};

void mp_sql_add_column(struct mp_sql_result *result, const char *name, enum mp_sql_column kind);

// Room for a cell of `size` bytes and one more, or NULL once the result is over its limit.
char *mp_sql_reserve_cell(struct mp_sql_result *result, size_t size);

// `bytes` is NULL for NULL.
void mp_sql_add_cell(struct mp_sql_result *result, const char *bytes, size_t size);

void mp_sql_refuse(struct mp_sql_result *result, const char *message, const char *sqlstate);

// Pushes a moonpost.SqlResult. It may raise.
void mp_sql_push_result(lua_State *L, const struct mp_sql_result *result);

void mp_sql_clear_result(struct mp_sql_result *result);

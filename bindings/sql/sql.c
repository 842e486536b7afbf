// `host.sql`: the socket that Lua sees, over whichever drivers were built.
#include "bindings/sql/sql.h"

#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "bindings/shared/value.h"
#include "runtime/thread.h"

#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SOCKET "moonpost.SqlSocket"
#define MAX_SETTINGS 64
#define EXIT_WAIT_MILLISECONDS 1000

struct cancel {
  void (*run)(void *argument);
  void *argument;
};

static atomic_int cancels;

static void *run_cancel(void *argument) {
  struct cancel cancel = *(struct cancel *)argument;
  free(argument);
  cancel.run(cancel.argument);
  cancels--;
  return NULL;
}

static void await_cancels(void) {
  for (int waited = 0; cancels > 0 && waited < EXIT_WAIT_MILLISECONDS; waited++) {
    usleep(1000);
  }
}

bool mp_sql_start_cancel(void (*run)(void *argument), void *argument) {
  static bool awaited;
  awaited = awaited || atexit(await_cancels) == 0;
  struct cancel *cancel = malloc(sizeof *cancel);
  if (!cancel) {
    return false;
  }
  *cancel = (struct cancel){run, argument};
  cancels++;
  if (!mp_thread_start(run_cancel, cancel)) {
    cancels--;
    free(cancel);
    return false;
  }
  return true;
}

static void close_link(struct mp_sql_socket *self, bool running) {
  if (self->link) {
    self->driver->close(self->link, running);
    self->link = NULL;
  }
}

void mp_sql_opened(struct mp_sql_socket *socket) {
  socket->state = MP_SQL_OPENED;
  mp_ready(&socket->source);
}

void mp_sql_answer(struct mp_sql_socket *socket, struct mp_sql_result *result) {
  if (result->over_limit) {
    snprintf(socket->reason, sizeof socket->reason, "not enough memory for the result");
    socket->fate = result->cost > result->limit ? MP_SQL_OVER_LIMIT : MP_SQL_LOST;
    close_link(socket, true);
  } else {
    socket->state = MP_SQL_ANSWERED;
    socket->result = *result;
    *result = (struct mp_sql_result){0};
  }
  mp_ready(&socket->source);
}

void mp_sql_end(struct mp_sql_socket *socket, const char *reason) {
  snprintf(socket->reason, sizeof socket->reason, "%s", reason);
  socket->fate = MP_SQL_LOST;
  close_link(socket, false);
  mp_ready(&socket->source);
}

static int sql_connect(lua_State *L) {
  const char *names[MAX_SETTINGS + 1] = {0};
  const char *values[MAX_SETTINGS + 1] = {0};
  lua_Integer id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  int count = 0;
  for (lua_pushnil(L); count < MAX_SETTINGS && lua_next(L, 2); lua_pop(L, 1), count++) {
    luaL_argcheck(L, lua_type(L, -2) == LUA_TSTRING, 2, "settings must have names");
    names[count] = lua_tostring(L, -2);
    values[count] = mp_text_field(L, 2, names[count]);
  }
  struct mp_sql_socket *self = mp_object(L, SOCKET, sizeof *self, 0);
  self->source.id = id;
  self->driver = lua_touserdata(L, lua_upvalueindex(1));
  if (count == MAX_SETTINGS) {
    mp_sql_end(self, "too many settings");
  } else {
    self->driver->connect(self, names, values);
  }
  return 1;
}

// 199.99 must reach a decimal column as 199.99, and 2.0 an integer column as 2.
static const char *spell_float(double number, char *spelling) {
  if (!isfinite(number)) {
    const char *infinity = number > 0 ? "Infinity" : "-Infinity";
    return isnan(number) ? "NaN" : infinity;
  }
  if (number == floor(number) && fabs(number) < 0x1p63) {
    snprintf(spelling, MP_NUMBER_SIZE, "%.0f", number);
    return spelling;
  }
  return mp_spell_float(number, spelling);
}

// Reads one of the values at index 3. Its text points into `spelling`, or at a string that the list keeps alive.
static struct mp_sql_value read_value(lua_State *L, int position, char *spelling) {
  struct mp_sql_value value = {.text = spelling};
  int top = lua_gettop(L);
  int type = lua_rawgeti(L, 3, position);
  spelling[0] = '\0';
  if (type == LUA_TBOOLEAN || lua_isinteger(L, -1)) {
    value.type = type == LUA_TBOOLEAN ? MP_SQL_BOOLEAN : MP_SQL_INTEGER;
    value.integer = type == LUA_TBOOLEAN ? lua_toboolean(L, -1) : lua_tointeger(L, -1);
    const char *truth = value.integer ? "true" : "false";
    snprintf(spelling, MP_NUMBER_SIZE, "%lld", value.integer);
    value.text = type == LUA_TBOOLEAN ? (char *)truth : spelling;
  } else if (type == LUA_TNUMBER) {
    value.type = MP_SQL_FLOAT;
    value.number = lua_tonumber(L, -1);
    value.text = (char *)spell_float(value.number, spelling);
  } else if (type == LUA_TTABLE) {
    value.type = MP_SQL_BYTES;
    lua_pushvalue(L, lua_upvalueindex(1));
    luaL_argcheck(L, lua_rawget(L, -2) == LUA_TSTRING, 3, "a table must hold bytes");
  } else if (type != LUA_TNIL) {
    value.type = MP_SQL_TEXT;
    luaL_argcheck(L, type == LUA_TSTRING, 3, "holds a value that SQL has no type for");
  }
  if (value.type == MP_SQL_TEXT || value.type == MP_SQL_BYTES) {
    value.text = (char *)lua_tolstring(L, -1, &value.size);
    luaL_argcheck(L, value.size <= INT32_MAX, 3, "holds a value of over 2 GiB");
  } else {
    value.size = strlen(value.text);
  }
  lua_settop(L, top);
  return value;
}

static int socket_send(lua_State *L) {
  struct mp_sql_socket *self = luaL_checkudata(L, 1, SOCKET);
  const char *text = mp_check_text(L, 2);
  luaL_checktype(L, 3, LUA_TTABLE);
  lua_Integer limit = luaL_checkinteger(L, 4);
  lua_getfield(L, 3, "n");
  lua_Integer count = lua_tointeger(L, -1);
  luaL_argcheck(L, count >= 0 && count <= UINT16_MAX, 3, "too many values");
  if (self->fate != MP_SQL_LIVE) {
    return 0;
  }
  luaL_argcheck(L, self->state == MP_SQL_IDLE, 1, "is not ready for a statement");

  // The first pass raises whatever there is to raise, before anything is allocated.
  char spelling[MP_NUMBER_SIZE];
  size_t size = strlen(text);
  size_t total = sizeof(struct mp_sql_statement) + size + 1;
  for (int i = 1; i <= count; i++) {
    total += sizeof(struct mp_sql_value) + read_value(L, i, spelling).size + 1;
  }
  struct mp_sql_statement *statement = malloc(total);
  if (!statement) {
    mp_no_memory(L);
  }
  char *end = (char *)&statement->values[count];
  *statement = (struct mp_sql_statement){.text = end, .size = size, .limit = (size_t)limit, .count = (int)count};
  end = mempcpy(end, text, size + 1);
  for (int i = 0; i < count; i++) {
    struct mp_sql_value value = read_value(L, i + 1, spelling);
    statement->values[i] = value;
    statement->values[i].text = end;
    end = mempcpy(end, value.text, value.size + 1);
  }
  self->state = MP_SQL_RUNNING;
  self->driver->send(self, statement);
  return 0;
}

static int push_answer(lua_State *L, struct mp_sql_socket *self) {
  int count = self->result.refused ? 4 : 2;
  if (self->result.refused) {
    lua_pushliteral(L, "error");
    lua_pushstring(L, self->result.message);
    lua_pushstring(L, self->result.sqlstate);
    lua_pushinteger(L, self->result.number);
  } else {
    lua_pushliteral(L, "result");
    mp_sql_push_result(L, &self->result);
  }
  mp_sql_clear_result(&self->result);
  self->state = MP_SQL_IDLE;
  return count;
}

static int socket_next(lua_State *L) {
  struct mp_sql_socket *self = mp_self(L, SOCKET);
  if (self->fate == MP_SQL_GONE) {
    return 0;
  }
  if (self->state == MP_SQL_ANSWERED) {
    return push_answer(L, self);
  }
  if (self->state == MP_SQL_OPENED) {
    lua_pushliteral(L, "open");
    self->state = MP_SQL_IDLE;
    return 1;
  }
  if (self->notice) {
    lua_pushliteral(L, "notice");
    self->notice = false;
    return 1;
  }
  if (self->fate == MP_SQL_LIVE) {
    return 0;
  }
  lua_pushstring(L, self->fate == MP_SQL_LOST ? "closed" : "limit");
  lua_pushstring(L, self->reason);
  self->fate = MP_SQL_GONE;
  return 2;
}

static int socket_close(lua_State *L) {
  struct mp_sql_socket *self = mp_self(L, SOCKET);
  close_link(self, self->state == MP_SQL_RUNNING);
  self->fate = MP_SQL_GONE;
  mp_sql_clear_result(&self->result);
  mp_forget(&self->source);
  return 0;
}

int mp_open_sql(lua_State *L) {
  static const luaL_Reg methods[] = {{"next", socket_next}, {"close", socket_close}, {NULL, NULL}};
  static const struct {
    const char *dialect;
    const struct mp_sql_driver *driver;
  } drivers[] = {
#ifdef MOONPOST_POSTGRES
      {"postgres", &mp_sql_postgres},
#endif
#ifdef MOONPOST_MYSQL
      {"mysql", &mp_sql_mysql},
#endif
      {NULL, NULL},
  };
  mp_class(L, SOCKET, methods);

  // With its one key at hand, `send` can read the values again without allocating.
  luaL_getmetatable(L, SOCKET);
  lua_getfield(L, -1, "__index");
  lua_pushliteral(L, "bytes");
  lua_pushcclosure(L, socket_send, 1);
  lua_setfield(L, -2, "send");

  lua_newtable(L);
  for (int i = 0; drivers[i].dialect; i++) {
    lua_newtable(L);
    lua_pushlightuserdata(L, (void *)drivers[i].driver);
    lua_pushcclosure(L, sql_connect, 1);
    lua_setfield(L, -2, "connect");
    lua_setfield(L, -2, drivers[i].dialect);
  }
  return 1;
}

// What `host.sql` and its drivers share. The Lua side's contract is scripts/moonpost/types/sql.lua.
#pragma once

#include "bindings/sql/result.h"
#include "runtime/loop.h"

enum mp_sql_type { MP_SQL_NULL, MP_SQL_BOOLEAN, MP_SQL_INTEGER, MP_SQL_FLOAT, MP_SQL_TEXT, MP_SQL_BYTES };

struct mp_sql_value {
  enum mp_sql_type type;
  long long integer; // Booleans too.
  double number;
  char *text; // Every value but NULL is spelled out here, with a NUL after it.
  size_t size;
};

// One block from `malloc`, which points at nothing outside itself, so that a thread can own it.
struct mp_sql_statement {
  const char *text;
  size_t size;
  size_t limit;
  int count;
  struct mp_sql_value values[];
};

struct mp_sql_socket;

// A driver's functions never raise, and tell of every failure through `mp_sql_end`.
struct mp_sql_driver {
  // The lists end with NULL, and are good for the length of the call.
  void (*connect)(struct mp_sql_socket *socket, const char *const *names, const char *const *values);
  // The driver frees the statement.
  void (*send)(struct mp_sql_socket *socket, struct mp_sql_statement *statement);
  // Called once if `link` is set. With `running`, it also asks the server to stop the statement.
  void (*close)(void *link, bool running);
};

struct mp_sql_socket {
  struct mp_source source;
  const struct mp_sql_driver *driver;
  void *link; // The driver's own.
  enum { MP_SQL_CONNECTING, MP_SQL_OPENED, MP_SQL_IDLE, MP_SQL_RUNNING, MP_SQL_ANSWERED } state;
  enum { MP_SQL_LIVE, MP_SQL_LOST, MP_SQL_OVER_LIMIT, MP_SQL_GONE } fate;
  bool notice;
  struct mp_sql_result result;
  char reason[MP_SQL_MESSAGE_SIZE];
};

extern const struct mp_sql_driver mp_sql_postgres;
extern const struct mp_sql_driver mp_sql_mysql;

// A driver's news. `mp_sql_answer` takes over what the result holds, and `mp_sql_end` closes the link.
void mp_sql_opened(struct mp_sql_socket *socket);
void mp_sql_answer(struct mp_sql_socket *socket, struct mp_sql_result *result);
void mp_sql_end(struct mp_sql_socket *socket, const char *reason);

// Runs a request to stop a statement on a thread, since both libraries block on one. The process gives it a moment
// to finish before it exits. If this gives false, the argument is still the caller's.
bool mp_sql_start_cancel(void (*run)(void *argument), void *argument);

// The PostgreSQL driver: libpq's non-blocking calls on the loop.
#include "bindings/sql/sql.h"

#include <libpq-fe.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SETTINGS 80
#define CANCEL_WAIT_MILLISECONDS 500

// The numbers of the built-in types are part of the protocol.
enum { BOOL = 16, BYTEA = 17, INT8 = 20, INT2 = 21, INT4 = 23, OID = 26, FLOAT4 = 700, FLOAT8 = 701 };

struct link {
  struct mp_sql_socket *socket;
  PGconn *connection;
  ev_io watcher;
  struct mp_sql_result result;
  char farewell[MP_SQL_MESSAGE_SIZE]; // Why the session ends, if libpq would not say.
};

static void watch(struct link *link, int events) {
  ev_io_stop(mp_loop(), &link->watcher);
  ev_io_set(&link->watcher, PQsocket(link->connection), events);
  ev_io_start(mp_loop(), &link->watcher);
}

static void lose(struct link *link) {
  mp_sql_end(link->socket, link->farewell[0] ? link->farewell : PQerrorMessage(link->connection));
}

static const char *field_or(const PGresult *part, int field, const char *otherwise) {
  const char *value = PQresultErrorField(part, field);
  return value ? value : otherwise;
}

// Without this receiver, libpq would print each notice to stderr.
static void note_farewell(void *owner, const PGresult *part) {
  struct link *link = owner;
  const char *severity = field_or(part, PG_DIAG_SEVERITY_NONLOCALIZED, "");
  if (strcmp(severity, "FATAL") == 0 || strcmp(severity, "PANIC") == 0) {
    snprintf(link->farewell, sizeof link->farewell, "%s", field_or(part, PG_DIAG_MESSAGE_PRIMARY, severity));
  }
}

static enum mp_sql_column kind_of(Oid type) {
  switch (type) {
  case BOOL:
    return MP_SQL_AS_BOOLEAN;
  case INT2:
  case INT4:
  case INT8:
  case OID:
    return MP_SQL_AS_INTEGER;
  case FLOAT4:
  case FLOAT8:
    return MP_SQL_AS_FLOAT;
  default:
    return MP_SQL_AS_STRING;
  }
}

static void add_cell(struct mp_sql_result *result, const PGresult *part, int row, int column) {
  const char *text = PQgetvalue(part, row, column);
  size_t size = (size_t)PQgetlength(part, row, column);
  if (PQgetisnull(part, row, column)) {
    mp_sql_add_cell(result, NULL, 0);
  } else if (PQftype(part, column) == BYTEA) {
    unsigned char *bytes = PQunescapeBytea((const unsigned char *)text, &size);
    result->over_limit |= bytes == NULL;
    mp_sql_add_cell(result, (const char *)bytes, size);
    PQfreemem(bytes);
  } else {
    mp_sql_add_cell(result, text, size);
  }
}

static void add_rows(struct mp_sql_result *result, PGresult *part) {
  int columns = PQnfields(part);
  for (int column = result->columns; column < columns; column++) {
    mp_sql_add_column(result, PQfname(part, column), kind_of(PQftype(part, column)));
  }
  for (int row = 0; row < PQntuples(part); row++, result->count++) {
    for (int column = 0; column < columns; column++) {
      add_cell(result, part, row, column);
    }
  }
  if (PQcmdTuples(part)[0]) {
    result->count = strtoll(PQcmdTuples(part), NULL, 10);
  }
}

// False if the session cannot go on.
static bool add_part(struct link *link, PGresult *part) {
  ExecStatusType status = PQresultStatus(part);
  if (status == PGRES_COPY_IN || status == PGRES_COPY_OUT || status == PGRES_COPY_BOTH) {
    snprintf(link->farewell, sizeof link->farewell, "COPY to or from the client is not supported");
    return false;
  }
  if (status != PGRES_FATAL_ERROR && status != PGRES_BAD_RESPONSE) {
    add_rows(&link->result, part);
    return true;
  }
  // An error without a code is libpq's own, and says nothing of what the server did.
  const char *sqlstate = field_or(part, PG_DIAG_SQLSTATE, "");
  const char *detail = field_or(part, PG_DIAG_MESSAGE_DETAIL, "");
  char message[MP_SQL_MESSAGE_SIZE];
  snprintf(message, sizeof message, "%s%s%s", field_or(part, PG_DIAG_MESSAGE_PRIMARY, ""), detail[0] ? ": " : "",
           detail);
  mp_sql_refuse(&link->result, message, sqlstate);
  note_farewell(link, part);
  return sqlstate[0] && !link->farewell[0];
}

// False if the link is gone.
static bool gather(struct link *link) {
  struct mp_sql_socket *socket = link->socket;
  while (socket->state == MP_SQL_RUNNING && !PQisBusy(link->connection)) {
    PGresult *part = PQgetResult(link->connection);
    bool alive = !part || add_part(link, part);
    bool over = !part || link->result.over_limit;
    PQclear(part);
    if (!alive) {
      lose(link);
    } else if (over) {
      link->result.in_transaction = PQtransactionStatus(link->connection) != PQTRANS_IDLE;
      mp_sql_answer(socket, &link->result);
    }
    if (!socket->link) {
      return false;
    }
  }
  return true;
}

// False if the link is gone.
static bool flush(struct link *link) {
  int unsent = PQflush(link->connection);
  int events = unsent ? EV_READ | EV_WRITE : EV_READ;
  if (unsent < 0) {
    lose(link);
  } else if ((link->watcher.events & (EV_READ | EV_WRITE)) != events) {
    watch(link, events);
  }
  return unsent >= 0;
}

static void exchange(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop, (void)events;
  struct link *link = MP_OWNER(watcher, struct link, watcher);
  // Writing comes first, because libpq may read while it writes, and the socket would not announce that again.
  if (!flush(link)) {
    return;
  }
  if (!PQconsumeInput(link->connection)) {
    lose(link);
    return;
  }
  if (!gather(link)) {
    return;
  }
  for (PGnotify *notice; (notice = PQnotifies(link->connection)); PQfreemem(notice)) {
    link->socket->notice = true;
    mp_ready(&link->socket->source);
  }
  if (link->farewell[0]) {
    lose(link);
  }
}

static void log_in(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)events;
  struct link *link = MP_OWNER(watcher, struct link, watcher);
  // libpq may close its socket and open another.
  ev_io_stop(loop, watcher);
  PostgresPollingStatusType status = PQconnectPoll(link->connection);
  if (status == PGRES_POLLING_READING || status == PGRES_POLLING_WRITING) {
    watch(link, status == PGRES_POLLING_READING ? EV_READ : EV_WRITE);
  } else if (status != PGRES_POLLING_OK || PQsetnonblocking(link->connection, 1) != 0) {
    lose(link);
  } else {
    ev_set_cb(watcher, exchange);
    watch(link, EV_READ);
    mp_sql_opened(link->socket);
  }
}

static void postgres_connect(struct mp_sql_socket *socket, const char *const *names, const char *const *values) {
  // Of two settings with one name the later wins. Looking for Kerberos credentials can block.
  const char *all_names[MAX_SETTINGS] = {"gssencmode", "fallback_application_name"};
  const char *all_values[MAX_SETTINGS] = {"disable", "moonpost"};
  int count = 2;
  for (int i = 0; names[i] && count < MAX_SETTINGS - 2; i++, count++) {
    all_names[count] = names[i];
    all_values[count] = values[i];
  }
  all_names[count] = "client_encoding";
  all_values[count] = "UTF8";

  struct link *link = calloc(1, sizeof *link);
  if (!link) {
    mp_sql_end(socket, "not enough memory");
    return;
  }
  socket->link = link;
  link->socket = socket;
  ev_init(&link->watcher, log_in);
  link->connection = PQconnectStartParams(all_names, all_values, 0);
  if (PQstatus(link->connection) == CONNECTION_BAD) {
    lose(link);
    return;
  }
  PQsetNoticeReceiver(link->connection, note_farewell, link);
  watch(link, EV_WRITE);
}

// Values have no type of their own, so the server reads each as its place in the statement demands.
static bool start(struct link *link, const struct mp_sql_statement *statement) {
  PGconn *connection = link->connection;
  size_t room = (size_t)statement->count + 1;
  const char **texts = (const char **)calloc(room, sizeof *texts);
  Oid *types = calloc(room, sizeof *types);
  int *sizes = calloc(room, sizeof *sizes);
  int *binary = calloc(room, sizeof *binary);
  bool started = texts && types && sizes && binary;
  if (!started) {
    snprintf(link->farewell, sizeof link->farewell, "not enough memory");
  }
  for (int i = 0; started && i < statement->count; i++) {
    const struct mp_sql_value *value = &statement->values[i];
    texts[i] = value->type == MP_SQL_NULL ? NULL : value->text;
    binary[i] = value->type == MP_SQL_BYTES;
    types[i] = binary[i] ? BYTEA : 0;
    sizes[i] = (int)value->size;
  }
  // Row by row, a result can be refused before all of it is in memory.
  started = started &&
            PQsendQueryParams(connection, statement->text, statement->count, types, texts, sizes, binary, 0) &&
            PQsetSingleRowMode(connection);
  free((void *)texts);
  free(types);
  free(sizes);
  free(binary);
  return started;
}

static void postgres_send(struct mp_sql_socket *socket, struct mp_sql_statement *statement) {
  struct link *link = socket->link;
  link->result.limit = statement->limit;
  bool started = start(link, statement);
  free(statement);
  if (started) {
    flush(link);
  } else {
    lose(link);
  }
}

// A pooler passes a cancel on only while the client that it is for is still connected. So the connection stays open
// until the statement has answered, or has had its time to.
static void cancel_and_finish(void *connection) {
  char ignored[256];
  PGcancel *request = PQgetCancel(connection);
  if (request && PQcancel(request, ignored, sizeof ignored)) {
    poll(&(struct pollfd){.fd = PQsocket(connection), .events = POLLIN}, 1, CANCEL_WAIT_MILLISECONDS);
  }
  PQfreeCancel(request);
  PQfinish(connection);
}

static void postgres_close(void *opaque, bool running) {
  struct link *link = opaque;
  ev_io_stop(mp_loop(), &link->watcher);
  if (!running || !mp_sql_start_cancel(cancel_and_finish, link->connection)) {
    PQfinish(link->connection);
  }
  mp_sql_clear_result(&link->result);
  free(link);
}

const struct mp_sql_driver mp_sql_postgres = {postgres_connect, postgres_send, postgres_close};

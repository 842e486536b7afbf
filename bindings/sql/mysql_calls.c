// Logging in to MySQL or MariaDB, and running one statement there.
#include "bindings/sql/mysql.h"

#include <errmsg.h>
#include <mysqld_error.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Holds any number or date as text. A longer cell is fetched a second time, straight into the result.
#define SHORT_CELL 400

static bool is(const char *setting, const char *value) {
  return setting && strcmp(setting, value) == 0;
}

static unsigned int number_of(const char *setting) {
  return setting ? (unsigned int)strtoul(setting, NULL, 10) : 0;
}

static void set_options(MYSQL *connection, const struct mp_mysql_login *login) {
  unsigned int seconds = number_of(login->connect_timeout);
  unsigned int off = 0;
  my_bool encrypt = (my_bool)!is(login->sslmode, "disable");
  my_bool verify = (my_bool)is(login->sslmode, "verify-full");
  mysql_options(connection, MYSQL_SET_CHARSET_NAME, "utf8mb4");
  mysql_options(connection, MYSQL_OPT_CONNECT_TIMEOUT, &seconds);
  // Otherwise the server may ask for any of our files.
  mysql_options(connection, MYSQL_OPT_LOCAL_INFILE, &off);
  mysql_options(connection, MYSQL_OPT_SSL_VERIFY_SERVER_CERT, &verify);
  if (encrypt) {
    mysql_ssl_set(connection, login->sslkey, login->sslcert, login->sslrootcert, NULL, NULL);
  }
}

static unsigned int server_status(MYSQL *connection) {
  unsigned int status = 0;
  mariadb_get_infov(connection, MARIADB_CONNECTION_SERVER_STATUS, &status);
  return status;
}

MYSQL *mp_mysql_log_in(const struct mp_mysql_login *login, char *reason) {
  MYSQL *connection = mysql_init(NULL);
  if (!connection) {
    snprintf(reason, MP_SQL_MESSAGE_SIZE, "not enough memory");
    return NULL;
  }
  set_options(connection, login);
  const char *path = login->host && login->host[0] == '/' ? login->host : NULL;
  unsigned int protocol = path ? MYSQL_PROTOCOL_SOCKET : MYSQL_PROTOCOL_TCP;
  mysql_options(connection, MYSQL_OPT_PROTOCOL, &protocol);
  // The certificate is checked against whatever the library connected to, so that must then be the name.
  const char *host = login->hostaddr && !is(login->sslmode, "verify-full") ? login->hostaddr : login->host;
  // With found rows, an UPDATE counts the rows that it matched, as on PostgreSQL.
  unsigned long flags = CLIENT_FOUND_ROWS | CLIENT_MULTI_RESULTS;
  if (!mysql_real_connect(connection, path ? NULL : host, login->user, login->password, login->dbname,
                          number_of(login->port), path, flags) ||
      (!(server_status(connection) & SERVER_STATUS_AUTOCOMMIT) && mysql_autocommit(connection, 1))) {
    snprintf(reason, MP_SQL_MESSAGE_SIZE, "%s", mysql_error(connection));
  } else if (is(login->sslmode, "require") && !mysql_get_ssl_cipher(connection)) {
    snprintf(reason, MP_SQL_MESSAGE_SIZE, "SSL is required, but the server does not support it");
  } else {
    return connection;
  }
  mysql_close(connection);
  return NULL;
}

void mp_mysql_kill(const struct mp_mysql_login *login, unsigned long connection_id) {
  char text[MP_SQL_MESSAGE_SIZE];
  MYSQL *connection = mp_mysql_log_in(login, text);
  // Ids only grow. After a smaller one the server has restarted, and the old id will be somebody else's.
  if (connection && mysql_thread_id(connection) > connection_id) {
    snprintf(text, sizeof text, "KILL QUERY %lu", connection_id);
    mysql_query(connection, text);
  }
  mysql_close(connection);
}

static enum mp_sql_column kind_of(enum enum_field_types type) {
  switch (type) {
  case MYSQL_TYPE_TINY:
  case MYSQL_TYPE_SHORT:
  case MYSQL_TYPE_INT24:
  case MYSQL_TYPE_LONG:
  case MYSQL_TYPE_LONGLONG:
  case MYSQL_TYPE_YEAR:
    return MP_SQL_AS_INTEGER;
  case MYSQL_TYPE_FLOAT:
  case MYSQL_TYPE_DOUBLE:
    return MP_SQL_AS_FLOAT;
  case MYSQL_TYPE_BIT:
    return MP_SQL_AS_BITS;
  default:
    return MP_SQL_AS_STRING;
  }
}

static void add_columns(struct mp_sql_result *result, MYSQL_RES *set) {
  for (MYSQL_FIELD *field; (field = mysql_fetch_field(set));) {
    mp_sql_add_column(result, field->name, kind_of(field->type));
  }
}

static void add_counts(struct mp_sql_result *result, MYSQL *connection) {
  if (result->columns > 0) {
    result->count = (long long)(result->cells / (size_t)result->columns);
  } else {
    result->count = (long long)mysql_affected_rows(connection);
    result->insert_id = mysql_insert_id(connection);
  }
}

// Reads one set of rows. Only the first is kept, when a procedure returns several.
static void read_plain_rows(struct mp_sql_result *result, MYSQL *connection, MYSQL_RES *set) {
  int columns = result->columns == 0 ? (int)mysql_num_fields(set) : 0;
  if (columns > 0) {
    add_columns(result, set);
  }
  for (MYSQL_ROW row; !result->over_limit && (row = mysql_fetch_row(set));) {
    const unsigned long *sizes = mysql_fetch_lengths(set);
    for (int column = 0; column < columns; column++) {
      mp_sql_add_cell(result, row[column], sizes[column]);
    }
  }
  if (result->over_limit) {
    // Freeing the set would read all the rest of it.
    mariadb_cancel(connection);
  }
}

// A statement without values needs no preparing, and MySQL cannot prepare every kind.
static unsigned int run_plain(MYSQL *connection, struct mp_sql_statement *statement, struct mp_sql_result *result) {
  for (int status = mysql_real_query(connection, statement->text, statement->size); status == 0;) {
    MYSQL_RES *set = mysql_use_result(connection);
    if (set) {
      read_plain_rows(result, connection, set);
      mysql_free_result(set);
    }
    add_counts(result, connection);
    status = mysql_errno(connection) || result->over_limit ? 1 : mysql_next_result(connection);
  }
  if (mysql_errno(connection)) {
    mp_sql_refuse(result, mysql_error(connection), mysql_sqlstate(connection));
  }
  return mysql_errno(connection);
}

static MYSQL_BIND bind_value(struct mp_sql_value *value) {
  switch (value->type) {
  case MP_SQL_NULL:
    return (MYSQL_BIND){.buffer_type = MYSQL_TYPE_NULL};
  case MP_SQL_BOOLEAN:
  case MP_SQL_INTEGER:
    return (MYSQL_BIND){.buffer_type = MYSQL_TYPE_LONGLONG, .buffer = &value->integer};
  case MP_SQL_FLOAT:
    return (MYSQL_BIND){.buffer_type = MYSQL_TYPE_DOUBLE, .buffer = &value->number};
  default:
    return (MYSQL_BIND){.buffer_type = value->type == MP_SQL_BYTES ? MYSQL_TYPE_BLOB : MYSQL_TYPE_STRING,
                        .buffer = value->text,
                        .buffer_length = value->size};
  }
}

struct cell {
  unsigned long size;
  my_bool is_null;
  char bytes[SHORT_CELL];
};

static void add_prepared_cell(struct mp_sql_result *result, MYSQL_STMT *prepared, int column, struct cell *cell) {
  if (cell->is_null || cell->size < SHORT_CELL) {
    mp_sql_add_cell(result, cell->is_null ? NULL : cell->bytes, cell->size);
    return;
  }
  MYSQL_BIND bind = {.buffer_type = MYSQL_TYPE_STRING, .buffer_length = cell->size};
  bind.buffer = mp_sql_reserve_cell(result, cell->size);
  if (bind.buffer) {
    mysql_stmt_fetch_column(prepared, &bind, (unsigned int)column, 0);
  }
}

// Like `read_plain_rows`. False if it failed.
static bool read_prepared_rows(struct mp_sql_result *result, MYSQL_STMT *prepared) {
  int columns = (int)mysql_stmt_field_count(prepared);
  int kept = result->columns == 0 ? columns : 0;
  MYSQL_RES *set = mysql_stmt_result_metadata(prepared);
  MYSQL_BIND *binds = calloc((size_t)columns, sizeof *binds);
  struct cell *cells = calloc((size_t)columns, sizeof *cells);
  int status = 1;
  if (set && binds && cells) {
    for (int column = 0; column < columns; column++) {
      struct cell *cell = &cells[column];
      binds[column] = (MYSQL_BIND){.buffer_type = MYSQL_TYPE_STRING,
                                   .buffer = cell->bytes,
                                   .buffer_length = SHORT_CELL,
                                   .length = &cell->size,
                                   .is_null = &cell->is_null};
    }
    if (kept > 0) {
      add_columns(result, set);
    }
    status = mysql_stmt_bind_result(prepared, binds) ? 1 : mysql_stmt_fetch(prepared);
    while (!result->over_limit && (status == 0 || status == MYSQL_DATA_TRUNCATED)) {
      for (int column = 0; column < kept; column++) {
        add_prepared_cell(result, prepared, column, &cells[column]);
      }
      status = mysql_stmt_fetch(prepared);
    }
  } else {
    result->over_limit = true;
  }
  mysql_free_result(set);
  free(binds);
  free(cells);
  return status == MYSQL_NO_DATA;
}

static unsigned int run_prepared(MYSQL *connection, MYSQL_STMT *prepared, struct mp_sql_statement *statement,
                                 struct mp_sql_result *result) {
  MYSQL_BIND *binds = calloc((size_t)statement->count, sizeof *binds);
  result->over_limit = binds == NULL;
  bool going = binds && mysql_stmt_prepare(prepared, statement->text, statement->size) == 0;
  if (going && mysql_stmt_param_count(prepared) != (unsigned long)statement->count) {
    mp_sql_refuse(result, "the server counts another number of placeholders", "07001");
    going = false;
  }
  for (int i = 0; going && i < statement->count; i++) {
    binds[i] = bind_value(&statement->values[i]);
  }
  going = going && !mysql_stmt_bind_param(prepared, binds) && mysql_stmt_execute(prepared) == 0;
  while (going && (mysql_stmt_field_count(prepared) == 0 || read_prepared_rows(result, prepared))) {
    add_counts(result, connection);
    going = mysql_stmt_more_results(prepared) && mysql_stmt_next_result(prepared) == 0;
  }
  free(binds);
  if (mysql_stmt_errno(prepared)) {
    mp_sql_refuse(result, mysql_stmt_error(prepared), mysql_stmt_sqlstate(prepared));
  }
  return mysql_stmt_errno(prepared);
}

static bool ends_connection(unsigned int code) {
  return (code >= CR_MIN_ERROR && code <= CR_MAX_ERROR) || (code >= CER_MIN_ERROR && code <= CER_MAX_ERROR) ||
         code == ER_SERVER_SHUTDOWN || code == ER_CONNECTION_KILLED || code == ER_NET_PACKET_TOO_LARGE;
}

void mp_mysql_run(MYSQL **connection, struct mp_sql_statement *statement, struct mp_sql_result *result) {
  MYSQL_STMT *prepared = statement->count > 0 ? mysql_stmt_init(*connection) : NULL;
  result->limit = statement->limit;
  result->over_limit = statement->count > 0 && !prepared;
  unsigned int code = 0;
  if (!result->over_limit) {
    code =
        prepared ? run_prepared(*connection, prepared, statement, result) : run_plain(*connection, statement, result);
  }
  result->number = code;
  result->in_transaction = (server_status(*connection) & SERVER_STATUS_IN_TRANS) != 0;
  if (result->over_limit || ends_connection(code)) {
    // The connection goes first, or closing the statement would read the rest of its rows.
    mariadb_cancel(*connection);
    mysql_close(*connection);
    *connection = NULL;
  }
  if (prepared) {
    mysql_stmt_close(prepared);
  }
}

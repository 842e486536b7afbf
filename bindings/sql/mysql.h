// The blocking half of the MySQL driver. These functions run on threads, and touch neither Lua nor the loop.
#pragma once

#include "bindings/sql/sql.h"

#include <mysql.h>

// One block from `malloc`. A setting that was not given is NULL.
struct mp_mysql_login {
  const char *host, *hostaddr, *port, *user, *password, *dbname, *connect_timeout;
  const char *sslmode, *sslrootcert, *sslcert, *sslkey;
};

// Gives NULL, and a reason of up to MP_SQL_MESSAGE_SIZE bytes, if it fails.
MYSQL *mp_mysql_log_in(const struct mp_mysql_login *login, char *reason);

// Fills the result. If the connection is of no further use, this closes it and sets `*connection` to NULL; the
// result is then over its limit, or its message says why.
void mp_mysql_run(MYSQL **connection, struct mp_sql_statement *statement, struct mp_sql_result *result);

// Stops the statement that another connection is running.
void mp_mysql_kill(const struct mp_mysql_login *login, unsigned long connection_id);

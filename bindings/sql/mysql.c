// The MySQL and MariaDB driver: each login and each statement is a job on a thread.
//
// libmariadb's non-blocking calls would not do. They wait in `poll` during the TLS handshake, and can check a
// certificate's name only if they resolve that name themselves, which also blocks.
#include "bindings/sql/mysql.h"

#include "runtime/thread.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

// A connection has one job at most, so the pools of connections are the real bound.
static struct mp_pool pool = {.limit = 1024};

// While `working`, the fields from `connection` on belong to the job's thread.
struct link {
  struct mp_job job;
  struct mp_sql_socket *socket; // NULL once Lua has closed it.
  struct mp_mysql_login *login;
  bool working;
  unsigned long id;
  ev_io watcher; // On a copy of the descriptor, since the library closes its own whenever a call fails.
  MYSQL *connection;
  struct mp_sql_statement *statement;
  struct mp_sql_result result;
};

struct kill {
  struct mp_mysql_login *login;
  unsigned long id;
};

static struct mp_mysql_login *copy_login(const struct mp_mysql_login *from) {
  enum { FIELDS = sizeof *from / sizeof from->host };
  const char *fields[FIELDS];
  memcpy((void *)fields, from, sizeof fields);
  size_t size = sizeof *from;
  for (int i = 0; i < FIELDS; i++) {
    size += fields[i] ? strlen(fields[i]) + 1 : 0;
  }
  struct mp_mysql_login *login = malloc(size);
  if (!login) {
    return NULL;
  }
  char *end = (char *)(login + 1);
  for (int i = 0; i < FIELDS; i++) {
    if (fields[i]) {
      const char *copy = end;
      end = stpcpy(end, fields[i]) + 1;
      fields[i] = copy;
    }
  }
  return memcpy(login, (const void *)fields, sizeof fields);
}

static const char *find(const char *const *names, const char *const *values, const char *name) {
  for (int i = 0; names[i]; i++) {
    if (strcmp(names[i], name) == 0) {
      return values[i];
    }
  }
  return NULL;
}

// An idle connection has room in its socket, so saying goodbye does not block.
static void destroy(struct link *link) {
  mysql_close(link->connection);
  mp_sql_clear_result(&link->result);
  free(link->statement);
  free(link->login);
  free(link);
}

static void work(struct mp_job *job) {
  struct link *link = MP_OWNER(job, struct link, job);
  if (link->statement) {
    mp_mysql_run(&link->connection, link->statement, &link->result);
  } else {
    link->connection = mp_mysql_log_in(link->login, link->result.message);
  }
}

// The server speaks unasked only to end the session.
static void hung_up(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)loop, (void)events;
  mp_sql_end(MP_OWNER(watcher, struct link, watcher)->socket, "the server closed the connection");
}

static void logged_in(struct link *link) {
  int own = mysql_get_socket(link->connection);
  int copy = fcntl(own, F_SETFD, FD_CLOEXEC) == 0 ? fcntl(own, F_DUPFD_CLOEXEC, 0) : -1;
  if (copy < 0) {
    mp_sql_end(link->socket, "too many open files");
    return;
  }
  link->id = mysql_thread_id(link->connection);
  ev_io_set(&link->watcher, copy, EV_READ);
  ev_io_start(mp_loop(), &link->watcher);
  mp_sql_opened(link->socket);
}

static void done(struct mp_job *job) {
  struct link *link = MP_OWNER(job, struct link, job);
  link->working = false;
  if (!link->socket) {
    destroy(link);
  } else if (!link->connection && !link->result.over_limit) {
    mp_sql_end(link->socket, link->result.message);
  } else if (!link->statement) {
    logged_in(link);
  } else {
    free(link->statement);
    link->statement = NULL;
    ev_io_start(mp_loop(), &link->watcher);
    mp_sql_answer(link->socket, &link->result);
  }
}

static void start(struct link *link) {
  ev_io_stop(mp_loop(), &link->watcher);
  link->working = mp_job_start(&pool, &link->job);
  if (!link->working) {
    mp_sql_end(link->socket, "cannot start a thread");
  }
}

static void driver_connect(struct mp_sql_socket *socket, const char *const *names, const char *const *values) {
#define SETTING(name) .name = find(names, values, #name)
  struct mp_mysql_login given = {
      SETTING(host),        SETTING(hostaddr),        SETTING(port),
      SETTING(user),        SETTING(password),        SETTING(dbname),
      SETTING(sslmode),     SETTING(sslcert),         SETTING(sslkey),
      SETTING(sslrootcert), SETTING(connect_timeout),
  };
#undef SETTING
  struct link *link = calloc(1, sizeof *link);
  struct mp_mysql_login *login = copy_login(&given);
  if (!link || !login || mysql_library_init(0, NULL, NULL) != 0) {
    free(link);
    free(login);
    mp_sql_end(socket, "not enough memory");
    return;
  }
  link->job = (struct mp_job){.run = work, .done = done};
  link->socket = socket;
  link->login = login;
  ev_io_init(&link->watcher, hung_up, -1, EV_READ);
  socket->link = link;
  start(link);
}

static void driver_send(struct mp_sql_socket *socket, struct mp_sql_statement *statement) {
  struct link *link = socket->link;
  link->statement = statement;
  start(link);
}

static void run_kill(void *argument) {
  struct kill *kill = argument;
  mp_mysql_kill(kill->login, kill->id);
  free(kill->login);
  free(kill);
}

static void start_kill(const struct link *link) {
  struct kill *kill = malloc(sizeof *kill);
  if (!kill) {
    return;
  }
  *kill = (struct kill){copy_login(link->login), link->id};
  if (!kill->login || !mp_sql_start_cancel(run_kill, kill)) {
    free(kill->login);
    free(kill);
  }
}

static void driver_close(void *opaque, bool running) {
  struct link *link = opaque;
  ev_io_stop(mp_loop(), &link->watcher);
  if (link->watcher.fd >= 0) {
    if (link->working) {
      // This ends the call that the thread is blocked in.
      shutdown(link->watcher.fd, SHUT_RDWR);
    }
    close(link->watcher.fd);
  }
  if (running) {
    start_kill(link);
  }
  link->socket = NULL;
  if (!link->working) {
    destroy(link);
  }
}

const struct mp_sql_driver mp_sql_mysql = {driver_connect, driver_send, driver_close};

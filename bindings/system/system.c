// `host.system`: this process, its signals and its standard input.
#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"
#include "runtime/memory.h"
#include "runtime/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SIGNAL "moonpost.Signal"
#define READER "moonpost.Reader"
#define READ_SIZE 65536

struct signal {
  struct mp_source source;
  ev_signal watcher;
};

struct reader {
  struct mp_source source;
  ev_io watcher;
  bool ended;
};

// Seconds that the loop may take to notice an urgent signal, and whether one is waiting for it.
#define PATIENCE 2
static volatile sig_atomic_t unnoticed;

static void give_up(int number) {
  (void)number;
  static const char words[] = "moonpost: the script does not wait, so the signal ends the process at once\n";
  if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) > 0) {
    (void)!write(STDERR_FILENO, words, sizeof words - 1);
  }
  _exit(1);
}

// It stands in for libev's handler. ev_feed_signal is made to be called from one.
static void urge(int number) {
  if (!unnoticed) {
    unnoticed = 1;
    alarm(PATIENCE);
  }
  ev_feed_signal(number);
}

static void signal_arrived(struct ev_loop *loop, ev_signal *watcher, int events) {
  (void)loop, (void)events;
  alarm(0);
  unnoticed = 0;
  mp_ready(&MP_OWNER(watcher, struct signal, watcher)->source);
}

static int system_signal(lua_State *L) {
  static const char *const names[] = {"TERM", "INT", "HUP", NULL};
  static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
  lua_Integer id = luaL_checkinteger(L, 1);
  int number = numbers[luaL_checkoption(L, 2, NULL, names)];
  bool urgent = lua_toboolean(L, 3);
  struct signal *self = mp_object(L, SIGNAL, sizeof *self, 0);
  self->source.id = id;
  ev_signal_init(&self->watcher, signal_arrived, number);
  ev_signal_start(mp_loop(), &self->watcher);
  if (urgent) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = give_up}, NULL);
    sigaction(number, &(struct sigaction){.sa_handler = urge, .sa_flags = SA_RESTART}, NULL);
  }
  return 1;
}

static int signal_close(lua_State *L) {
  struct signal *self = mp_self(L, SIGNAL);
  ev_signal_stop(mp_loop(), &self->watcher);
  mp_forget(&self->source);
  return 0;
}

static void input_arrived(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)events;
  ev_io_stop(loop, watcher);
  mp_ready(&MP_OWNER(watcher, struct reader, watcher)->source);
}

static int system_stdin(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  struct reader *self = mp_object(L, READER, sizeof *self, 0);
  self->source.id = id;
  ev_io_init(&self->watcher, input_arrived, STDIN_FILENO, EV_READ);
  return 1;
}

// The descriptor is shared with the shell, so it is left blocking and asked before each read.
static int reader_read(lua_State *L) {
  struct reader *self = mp_self(L, READER);
  struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  if (!self->ended && poll(&input, 1, 0) > 0) {
    luaL_Buffer bytes;
    ssize_t size = read(STDIN_FILENO, luaL_buffinitsize(L, &bytes, READ_SIZE), READ_SIZE);
    if (size > 0) {
      luaL_pushresultsize(&bytes, (size_t)size);
      return 1;
    }
    self->ended = size == 0 || (errno != EAGAIN && errno != EINTR);
    if (size < 0 && self->ended) {
      return mp_fail(L, "cannot read the standard input: %s", strerror(errno));
    }
  }
  if (self->ended) {
    lua_pushnil(L);
  } else {
    ev_io_start(mp_loop(), &self->watcher);
    lua_pushboolean(L, false);
  }
  return 1;
}

static int reader_close(lua_State *L) {
  struct reader *self = mp_self(L, READER);
  self->ended = true;
  ev_io_stop(mp_loop(), &self->watcher);
  mp_forget(&self->source);
  return 0;
}

// How many descriptors the process may have, and whether it can open two more, as a look-up of a name does.
static int system_descriptors(lua_State *L) {
  int ends[2];
  bool opened = pipe2(ends, O_CLOEXEC) == 0;
  if (opened) {
    close(ends[0]);
    close(ends[1]);
  }
  lua_pushinteger(L, sysconf(_SC_OPEN_MAX));
  lua_pushboolean(L, opened);
  return 2;
}

static int system_isatty(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

// getrusage is no use for the peak: it counts that of the program which started this one.
static int system_usage(lua_State *L) {
  long long resident = 0;
  long long peak = 0;
  FILE *status = fopen("/proc/self/status", "re");
  if (status) {
    char line[256];
    while (fgets(line, sizeof line, status)) {
      if (strncmp(line, "VmRSS:", 6) == 0) {
        resident = strtoll(line + 6, NULL, 10);
      } else if (strncmp(line, "VmHWM:", 6) == 0) {
        peak = strtoll(line + 6, NULL, 10);
      }
    }
    fclose(status);
  }
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  lua_createtable(L, 0, 3);
  lua_pushnumber(L, (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                        (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1e-6);
  lua_setfield(L, -2, "cpu");
  lua_pushinteger(L, resident * 1024);
  lua_setfield(L, -2, "rss");
  lua_pushinteger(L, peak * 1024);
  lua_setfield(L, -2, "peak_rss");
  return 1;
}

// A server may take seconds to listen, or be restarted, and meanwhile the kernel would give its port to someone else.
// So a socket stays bound to it until we exit. It never listens, which lets a server with SO_REUSEADDR bind as well.
static int system_free_port(lua_State *L) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int yes = 1, holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool found = holder >= 0 && bind(holder, (struct sockaddr *)&address, size) == 0 &&
               setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
               getsockname(holder, (struct sockaddr *)&address, &size) == 0;
  if (!found) {
    int error = errno;
    if (holder >= 0) {
      close(holder);
    }
    return luaL_error(L, "cannot find a free port: %s", strerror(error));
  }
  lua_pushinteger(L, ntohs(address.sin_port));
  return 1;
}

static int system_limit_memory(lua_State *L) {
  lua_Integer bytes = luaL_checkinteger(L, 1);
  luaL_argcheck(L, bytes > 0, 1, "must be positive");
  mp_limit_memory((size_t)bytes);
  return 0;
}

// systemd's notification protocol: one datagram to a path, or to an abstract name, which is written with "@".
static int system_notify(lua_State *L) {
  size_t length = 0;
  size_t size = 0;
  const char *name = luaL_checklstring(L, 1, &length);
  const char *state = luaL_checklstring(L, 2, &size);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  if (length >= sizeof address.sun_path || (name[0] != '/' && name[0] != '@')) {
    return mp_fail(L, "%s is not a socket's address", name);
  }
  memcpy(address.sun_path, name, length);
  if (name[0] == '@') {
    address.sun_path[0] = '\0';
  }
  int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  bool sent = sender >= 0 && sendto(sender, state, size, MSG_NOSIGNAL, (struct sockaddr *)&address,
                                    (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) >= 0;
  int error = errno;
  if (sender >= 0) {
    close(sender);
  }
  if (!sent) {
    return mp_fail(L, "%s: %s", name, strerror(error));
  }
  lua_pushboolean(L, true);
  return 1;
}

static void set_text(lua_State *L, const char *name, const char *text) {
  lua_pushstring(L, text);
  lua_setfield(L, -2, name);
}

int mp_open_system(lua_State *L) {
  static const luaL_Reg signal_methods[] = {{"close", signal_close}, {NULL, NULL}};
  static const luaL_Reg reader_methods[] = {{"read", reader_read}, {"close", reader_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {
      {"signal", system_signal},
      {"stdin", system_stdin},
      {"descriptors", system_descriptors},
      {"isatty", system_isatty},
      {"usage", system_usage},
      {"free_port", system_free_port},
      {"limit_memory", system_limit_memory},
      {"notify", system_notify},
      {NULL, NULL},
  };
  mp_class(L, SIGNAL, signal_methods);
  mp_class(L, READER, reader_methods);
  luaL_newlib(L, functions);
  set_text(L, "version", MOONPOST_VERSION);
  struct mp_paths paths;
  if (mp_find_paths(&paths)) {
    set_text(L, "executable", paths.executable);
    set_text(L, "scripts", paths.scripts);
    set_text(L, "libraries", paths.libraries);
  }
  lua_pushinteger(L, getuid());
  lua_setfield(L, -2, "uid");
  return 1;
}

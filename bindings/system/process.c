// `host.process`: children that are watched from the loop and do not outlive this process.
#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROCESS "moonpost.Process"
#define STREAMS 3

struct process {
  struct mp_source source;
  ev_signal watcher;
  pid_t pid;
  bool group;
  bool ours; // It has not been reaped, so no other process can have its number.
  bool exited;
  int status;
};

// Everything is prepared before the fork, after which the child may not allocate.
struct launch {
  char **argv, **environment;
  const char *cwd, *streams[STREAMS];
  bool group;
  pid_t parent;
};

// What the child sends back if it cannot start. The two share their addresses.
struct setback {
  const char *subject;
  int error;
};

// The strings of the list on top of the stack, as an array that is pushed and is good while the list is.
static char **to_words(lua_State *L, const char *name) {
  size_t count = lua_rawlen(L, -1);
  char **words = lua_newuserdatauv(L, (count + 1) * sizeof *words, 0);
  for (size_t i = 0; i < count; i++) {
    if (lua_rawgeti(L, -2, (lua_Integer)i + 1) != LUA_TSTRING || strlen(lua_tostring(L, -1)) != lua_rawlen(L, -1)) {
      luaL_error(L, "%s must hold only strings without a NUL byte", name);
    }
    words[i] = (char *)lua_tostring(L, -1);
    lua_pop(L, 1);
  }
  words[count] = NULL;
  return words;
}

static char **to_environment(lua_State *L, int changes) {
  lua_newtable(L);
  int list = lua_gettop(L);
  lua_Integer count = 0;
  for (char **entry = environ; *entry; entry++) {
    lua_pushlstring(L, *entry, strcspn(*entry, "="));
    if (lua_rawget(L, changes) == LUA_TNIL) {
      lua_pushstring(L, *entry);
      lua_rawseti(L, list, ++count);
    }
    lua_pop(L, 1);
  }
  for (lua_pushnil(L); lua_next(L, changes); lua_pop(L, 1)) {
    if (lua_toboolean(L, -1)) {
      lua_pushvalue(L, -2);
      lua_pushliteral(L, "=");
      lua_pushvalue(L, -3);
      lua_concat(L, 3);
      lua_rawseti(L, list, ++count);
    }
  }
  return to_words(L, "env");
}

static struct launch to_launch(lua_State *L) {
  static const char *const streams[STREAMS] = {"stdin", "stdout", "stderr"};
  struct launch launch = {.cwd = mp_text_field(L, 2, "cwd"), .environment = environ, .parent = getpid()};
  for (int i = 0; i < STREAMS; i++) {
    launch.streams[i] = mp_text_field(L, 2, streams[i]);
  }
  launch.streams[0] = launch.streams[0] ? launch.streams[0] : "/dev/null";
  lua_getfield(L, 2, "group");
  launch.group = lua_toboolean(L, -1);
  luaL_argcheck(L, lua_getfield(L, 2, "argv") == LUA_TTABLE && lua_rawlen(L, -1) > 0, 2, "needs an argv");
  launch.argv = to_words(L, "argv");
  if (lua_getfield(L, 2, "env") != LUA_TNIL) {
    luaL_argcheck(L, lua_istable(L, -1), 2, "env must be a table");
    launch.environment = to_environment(L, lua_gettop(L));
  }
  return launch;
}

// Returns only if it fails, with what it could not use.
static const char *become_child(const struct launch *launch) {
  for (int number = 1; number < NSIG; number++) {
    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
  }
  if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != launch->parent || (launch->group && setpgid(0, 0) != 0)) {
    return launch->argv[0];
  }
  for (int i = 0; i < STREAMS; i++) {
    int flags = O_CLOEXEC | (i == STDIN_FILENO ? O_RDONLY : O_WRONLY | O_CREAT | O_APPEND);
    int file = launch->streams[i] ? open(launch->streams[i], flags, 0666) : i;
    if (file < 0 || dup2(file, i) < 0) {
      return launch->streams[i];
    }
  }
  if (launch->cwd && chdir(launch->cwd) != 0) {
    return launch->cwd;
  }
#ifdef CLOSE_RANGE_CLOEXEC
  close_range(STREAMS, UINT_MAX, CLOSE_RANGE_CLOEXEC); // Lua's own files lack the flag.
#endif
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, NULL);
  environ = launch->environment;
  execvp(launch->argv[0], launch->argv);
  return launch->argv[0];
}

static struct setback start(struct process *self, const struct launch *launch) {
  int report[2];
  if (pipe2(report, O_CLOEXEC) != 0) {
    return (struct setback){launch->argv[0], errno};
  }
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  self->pid = fork();
  struct setback setback = {self->pid < 0 ? launch->argv[0] : NULL, errno};
  if (self->pid == 0) {
    setback.subject = become_child(launch);
    setback.error = errno;
    (void)!write(report[1], &setback, sizeof setback);
    _exit(127);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  close(report[1]);
  while (read(report[0], &setback, sizeof setback) < 0 && errno == EINTR) {
  }
  close(report[0]);
  self->ours = self->pid > 0;
  self->group = launch->group && !setback.subject;
  return setback;
}

// The leader of a group is left unreaped until `close`, so that `kill` can still safely reach the others.
static void collect(struct process *self, int flags) {
  siginfo_t info = {0};
  while (waitid(P_PID, (id_t)self->pid, &info, WEXITED | flags) != 0 && errno == EINTR) {
  }
  if (info.si_pid != 0) {
    self->ours = flags & WNOWAIT;
    self->exited = true;
    self->status = info.si_status + (info.si_code == CLD_EXITED ? 0 : 128);
    ev_signal_stop(mp_loop(), &self->watcher);
    mp_ready(&self->source);
  }
}

static void check_exit(struct process *self) {
  if (self->ours && !self->exited) {
    collect(self, WNOHANG | (self->group ? WNOWAIT : 0));
  }
}

static void child_changed(struct ev_loop *loop, ev_signal *watcher, int events) {
  (void)loop, (void)events;
  check_exit(MP_OWNER(watcher, struct process, watcher));
}

static void send_signal(const struct process *self, int number) {
  if (self->ours) {
    kill(self->group ? -self->pid : self->pid, number);
  }
}

static void finish(struct process *self) {
  if (!self->exited) {
    send_signal(self, SIGKILL);
  }
  if (self->ours) {
    collect(self, 0);
  }
  self->ours = false;
  ev_signal_stop(mp_loop(), &self->watcher);
  mp_forget(&self->source);
}

static int process_spawn(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  struct launch launch = to_launch(L);
  struct process *self = mp_object(L, PROCESS, sizeof *self, 0);
  self->source.id = id;
  ev_signal_init(&self->watcher, child_changed, SIGCHLD);
  ev_signal_start(mp_loop(), &self->watcher);
  struct setback setback = start(self, &launch);
  if (!setback.subject) {
    return 1;
  }
  finish(self);
  if (setback.subject == launch.argv[0]) {
    return mp_fail(L, "cannot run %s: %s", launch.argv[0], strerror(setback.error));
  }
  return mp_fail(L, "cannot run %s: %s: %s", launch.argv[0], setback.subject, strerror(setback.error));
}

static int process_status(lua_State *L) {
  struct process *self = mp_self(L, PROCESS);
  check_exit(self);
  if (self->exited) {
    lua_pushinteger(L, self->status);
  } else {
    lua_pushnil(L);
  }
  return 1;
}

static int process_kill(lua_State *L) {
  static const char *const names[] = {"TERM", "INT", "HUP", "KILL", "STOP", "CONT", NULL};
  static const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGKILL, SIGSTOP, SIGCONT};
  struct process *self = mp_self(L, PROCESS);
  send_signal(self, numbers[luaL_checkoption(L, 2, NULL, names)]);
  return 0;
}

static int process_close(lua_State *L) {
  finish(mp_self(L, PROCESS));
  return 0;
}

static int process_index(lua_State *L) {
  struct process *self = luaL_checkudata(L, 1, PROCESS);
  if (lua_type(L, 2) == LUA_TSTRING && strcmp(lua_tostring(L, 2), "pid") == 0) {
    lua_pushinteger(L, self->pid);
  } else {
    lua_rawget(L, lua_upvalueindex(1));
  }
  return 1;
}

// One that has ended but that nobody has reaped, as happens in containers, is not alive.
static bool is_zombie(pid_t pid) {
  char text[512];
  snprintf(text, sizeof text, "/proc/%d/stat", pid);
  int file = open(text, O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    return false;
  }
  ssize_t size = read(file, text, sizeof text - 1);
  close(file);
  text[size > 0 ? size : 0] = '\0';
  const char *after_name = strrchr(text, ')');
  return after_name && strncmp(after_name, ") Z", 3) == 0;
}

static int process_alive(lua_State *L) {
  lua_Integer pid = luaL_checkinteger(L, 1);
  lua_pushboolean(L,
                  pid > 0 && pid <= INT_MAX && (kill((pid_t)pid, 0) == 0 || errno == EPERM) && !is_zombie((pid_t)pid));
  return 1;
}

int mp_open_process(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"status", process_status}, {"kill", process_kill}, {"close", process_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"spawn", process_spawn}, {"alive", process_alive}, {NULL, NULL}};
  mp_class(L, PROCESS, methods);
  luaL_getmetatable(L, PROCESS);
  lua_getfield(L, -1, "__index");
  lua_pushcclosure(L, process_index, 1);
  lua_setfield(L, -2, "__index");
  luaL_newlib(L, functions);
  return 1;
}

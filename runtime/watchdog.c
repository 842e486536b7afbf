// A timer on this thread's CPU clock counts ticks, and its signal sets a hook once a watch is overdue.
//
// So entering and leaving only store numbers, an idle process gets no signal, and code runs unhooked until it is late.
#include "runtime/watchdog.h"

#include <errno.h>
#include <lauxlib.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TICKS_PER_SECOND 100
#define NEVER 1e15
#define MAX_WATCHES 64

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

struct watch {
  lua_State *caller;
  lua_State *_Atomic thread;
  long long overdue, fatal; // In ticks.
};

// The signal handler reads only watches below `depth`, so one is filled in before `depth` grows.
static struct watch watches[MAX_WATCHES];
static atomic_int depth;
static atomic_llong ticks;
static bool ticking;

// Keys in the registry: the table that keeps watched coroutines alive, and the set of spared prefixes.
static const char ANCHORS;
static const char SPARED;

static struct watch *innermost(void) {
  int count = atomic_load_explicit(&depth, memory_order_acquire);
  return count > 0 ? &watches[count - 1] : NULL;
}

static bool is_overdue(const struct watch *watch) {
  return watch && ticks >= watch->overdue;
}

static bool is_spared(lua_State *L, const char *source) {
  bool spared = false;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &SPARED);
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    spared = spared || strncmp(source, lua_tostring(L, -2), lua_rawlen(L, -2)) == 0;
  }
  lua_pop(L, 1);
  return spared;
}

static void interrupt(lua_State *L, lua_Debug *frame) {
  // A hook is inherited by new coroutines and outlasts its watch, so it removes itself when it is not wanted.
  if (!is_overdue(innermost())) {
    lua_sethook(L, NULL, 0, 0);
    return;
  }
  lua_getinfo(L, "S", frame);
  if (is_spared(L, frame->source)) {
    return;
  }
  if (lua_isyieldable(L)) {
    lua_yield(L, 0);
  } else {
    luaL_error(L, "used the CPU for too long without a wait");
  }
}

// lua_sethook is the one function of Lua's that a signal handler may call.
static void hook_if_overdue(void) {
  struct watch *watch = innermost();
  if (is_overdue(watch)) {
    lua_sethook(watch->thread, interrupt, LUA_MASKCOUNT, 1);
  }
}

static void tick(int number, siginfo_t *info, void *context) {
  (void)number, (void)context;
  ticks += 1 + (info->si_code == SI_TIMER ? info->si_overrun : 0);
  struct watch *watch = innermost();
  if (watch && ticks >= watch->fatal) {
    static const char words[] = "moonpost: a handler held the CPU for ten times its limit and could not be stopped, so "
                                "the process ends (look for one long call, such as a pattern match on a large text)\n";
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) > 0) {
      (void)!write(STDERR_FILENO, words, sizeof words - 1);
    }
    _exit(1);
  }
  hook_if_overdue();
}

static void start_ticking(lua_State *L) {
  struct sigaction action = {.sa_sigaction = tick, .sa_flags = SA_SIGINFO | SA_RESTART};
  struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM};
  event.sigev_notify_thread_id = gettid();
  struct timespec period = {.tv_nsec = 1000000000L / TICKS_PER_SECOND};
  timer_t timer;
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGVTALRM);
  if (sigaction(SIGVTALRM, &action, NULL) != 0 || pthread_sigmask(SIG_UNBLOCK, &only, NULL) != 0 ||
      timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) != 0 ||
      timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL) != 0) {
    luaL_error(L, "cannot start the CPU watchdog: %s", strerror(errno));
  }
  ticking = true;
}

static lua_State *check_thread(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTHREAD);
  return lua_tothread(L, 1);
}

// Ends the watches from `count` on. The table has room for all, so this and `enter` never allocate.
static void unwind(lua_State *L, int count) {
  for (int level = depth; level > count; level--) {
    atomic_store_explicit(&depth, level - 1, memory_order_release);
    if (lua_gethook(watches[level - 1].thread) == interrupt) {
      lua_sethook(watches[level - 1].thread, NULL, 0, 0);
    }
    lua_pushnil(L);
    lua_rawseti(L, lua_upvalueindex(1), level);
  }
}

// The watch that this coroutine began, or `depth`. Watches above it were left open by code that was stopped.
static int own_watch(lua_State *L) {
  int index = 0;
  while (index < depth && watches[index].caller != L) {
    index++;
  }
  return index;
}

static long long tick_after(double seconds, long long outer) {
  // The tick in progress does not count, so code never gets less than its limit.
  double count = ceil(seconds * TICKS_PER_SECOND);
  long long due = ticks + 1 + (long long)(count < NEVER ? count : NEVER);
  return due < outer ? due : outer;
}

static int watchdog_enter(lua_State *L) {
  static const struct watch outside = {.overdue = (long long)NEVER, .fatal = (long long)NEVER};
  lua_State *thread = check_thread(L);
  double seconds = luaL_checknumber(L, 2);
  luaL_argcheck(L, seconds >= 0, 2, "must not be negative");
  if (!ticking && isfinite(seconds)) {
    start_ticking(L);
  }
  int index = own_watch(L);
  if (index == MAX_WATCHES) {
    return luaL_error(L, "guarded calls are nested more than %d deep", MAX_WATCHES);
  }
  unwind(L, index);
  const struct watch *outer = index > 0 ? &watches[index - 1] : &outside;
  struct watch *watch = &watches[index];
  watch->caller = L;
  atomic_store_explicit(&watch->thread, thread, memory_order_relaxed);
  watch->overdue = tick_after(seconds, outer->overdue);
  watch->fatal = tick_after(seconds > 0.1 ? 10 * seconds : 1, outer->fatal);
  lua_pushvalue(L, 1);
  lua_rawseti(L, lua_upvalueindex(1), index + 1);
  atomic_store_explicit(&depth, index + 1, memory_order_release);
  return 0;
}

static int watchdog_switch(lua_State *L) {
  lua_State *thread = check_thread(L);
  struct watch *watch = innermost();
  if (watch) {
    watch->thread = thread;
    lua_pushvalue(L, 1);
    lua_rawseti(L, lua_upvalueindex(1), depth);
    hook_if_overdue();
  }
  return 0;
}

static bool leave(lua_State *L) {
  int index = own_watch(L);
  bool overdue = index < depth && is_overdue(&watches[index]);
  unwind(L, index);
  hook_if_overdue();
  return overdue;
}

static int watchdog_leave(lua_State *L) {
  lua_pushboolean(L, leave(L));
  return 1;
}

static int watchdog_resume(lua_State *L) {
  enum { ARGUMENTS = 2, RESULTS = 4 };
  lua_State *thread = check_thread(L);
  lua_settop(L, 2 + ARGUMENTS);
  if (!lua_checkstack(thread, ARGUMENTS)) {
    lua_pushboolean(L, false);
    lua_pushboolean(L, false);
    lua_pushliteral(L, "not enough memory");
    return 3;
  }
  watchdog_enter(L);
  lua_xmove(L, thread, ARGUMENTS);
  int count = 0;
  bool alive = lua_resume(thread, L, ARGUMENTS, &count) <= LUA_YIELD;
  lua_pushboolean(L, leave(L));
  lua_pushboolean(L, alive);
  count = alive ? count : 1;
  if (count > RESULTS) {
    lua_pop(thread, count - RESULTS);
    count = RESULTS;
  }
  lua_xmove(thread, L, count);
  return 2 + count;
}

static int watchdog_spare(lua_State *L) {
  luaL_checktype(L, 1, LUA_TSTRING);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &SPARED);
  lua_pushvalue(L, 1);
  lua_pushboolean(L, true);
  lua_rawset(L, -3);
  return 0;
}

// The state is closing, perhaps from within a watch, and its coroutines are about to be freed.
static int forget_watches(lua_State *L) {
  (void)L;
  depth = 0;
  return 0;
}

bool mp_watchdog_entered(void) {
  return innermost() != NULL;
}

void mp_push_watchdog(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"enter", watchdog_enter}, {"resume", watchdog_resume}, {"switch", watchdog_switch},
      {"leave", watchdog_leave}, {"spare", watchdog_spare},   {NULL, NULL},
  };
  luaL_newlibtable(L, functions);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &ANCHORS) == LUA_TNIL) {
    lua_pop(L, 1);
    lua_newtable(L);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &SPARED);
    lua_createtable(L, MAX_WATCHES, 0);
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &ANCHORS);
    lua_newtable(L);
    lua_pushcfunction(L, forget_watches);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
  }
  luaL_setfuncs(L, functions, 1);
}

// `host.files`: what Lua's `io` lacks for folders, and news of changes in them.
#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#define WATCH "moonpost.FileWatch"
#define CHANGES (IN_CLOSE_WRITE | IN_CREATE | IN_DELETE | IN_MOVE | IN_ONLYDIR)
#define OPEN_FOLDERS 32

// Its user value maps inotify's numbers to folders.
struct watch {
  struct mp_source source;
  ev_io watcher;
  bool open, closed;
  size_t start, end;
  char events[4096];
};

static int fail(lua_State *L, const char *action, const char *path) {
  return mp_fail(L, "cannot %s %s: %s", action, path, strerror(errno));
}

static int succeed(lua_State *L) {
  lua_pushboolean(L, true);
  return 1;
}

static int files_kind(lua_State *L) {
  struct stat file;
  if (stat(mp_check_text(L, 1), &file) != 0) {
    lua_pushnil(L);
  } else if (S_ISDIR(file.st_mode)) {
    lua_pushliteral(L, "folder");
  } else {
    lua_pushstring(L, S_ISREG(file.st_mode) ? "file" : "other");
  }
  return 1;
}

struct listing {
  struct dirent **entries;
  int count;
};

static int is_listed(const struct dirent *entry) {
  return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **left, const struct dirent **right) {
  return strcmp((*left)->d_name, (*right)->d_name);
}

static int push_listing(lua_State *L) {
  const struct listing *listing = lua_touserdata(L, 1);
  lua_createtable(L, listing->count, 0);
  for (int i = 0; i < listing->count; i++) {
    lua_pushstring(L, listing->entries[i]->d_name);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int files_list(lua_State *L) {
  const char *folder = mp_check_text(L, 1);
  struct listing listing;
  listing.count = scandir(folder, &listing.entries, is_listed, by_name);
  if (listing.count < 0) {
    return fail(L, "list", folder);
  }
  int status = mp_try(L, push_listing, &listing, 1);
  for (int i = 0; i < listing.count; i++) {
    free(listing.entries[i]);
  }
  free(listing.entries);
  return mp_outcome(L, status);
}

static int files_make_folder(lua_State *L) {
  const char *path = mp_check_text(L, 1);
  mode_t mode = lua_toboolean(L, 2) ? 0700 : 0777;
  size_t length = 0;
  do {
    length += strspn(path + length, "/");
    length += strcspn(path + length, "/");
    const char *part = lua_pushlstring(L, path, length);
    struct stat file;
    if (mkdir(part, mode) != 0) {
      int error = errno;
      if (stat(part, &file) != 0 || !S_ISDIR(file.st_mode)) {
        errno = error;
        return fail(L, "make the folder", part);
      }
    }
    lua_pop(L, 1);
  } while (path[length]);
  return succeed(L);
}

static int files_temporary_folder(lua_State *L) {
  const char *parent = getenv("TMPDIR");
  parent = parent && parent[0] ? parent : "/tmp";
  char path[PATH_MAX];
  errno = ENAMETOOLONG;
  if (snprintf(path, sizeof path, "%s/%sXXXXXX", parent, mp_check_text(L, 1)) >= PATH_MAX || !mkdtemp(path)) {
    return fail(L, "make a folder in", parent);
  }
  lua_pushstring(L, path);
  return 1;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place) {
  (void)file, (void)kind, (void)place;
  return remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

static int files_remove(lua_State *L) {
  const char *path = mp_check_text(L, 1);
  struct stat file;
  if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 &&
      (errno != ENOENT || lstat(path, &file) == 0)) {
    return fail(L, "remove", path);
  }
  return succeed(L);
}

static int files_absolute(lua_State *L) {
  const char *path = mp_check_text(L, 1);
  char absolute[PATH_MAX];
  if (!realpath(path, absolute)) {
    return fail(L, "find", path);
  }
  lua_pushstring(L, absolute);
  return 1;
}

static void changed(struct ev_loop *loop, ev_io *watcher, int events) {
  (void)events;
  ev_io_stop(loop, watcher);
  mp_ready(&MP_OWNER(watcher, struct watch, watcher)->source);
}

static int files_watch(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  struct watch *self = mp_object(L, WATCH, sizeof *self, 1);
  self->source.id = id;
  lua_newtable(L);
  lua_setiuservalue(L, -2, 1);
  return 1;
}

static int watch_add(lua_State *L) {
  struct watch *self = mp_self(L, WATCH);
  const char *folder = mp_check_text(L, 2);
  luaL_argcheck(L, !self->closed, 1, "is closed");
  if (!self->open) {
    int descriptor = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (descriptor < 0) {
      return fail(L, "watch", folder);
    }
    self->open = true;
    ev_io_init(&self->watcher, changed, descriptor, EV_READ);
    ev_io_start(mp_loop(), &self->watcher);
  }
  int number = inotify_add_watch(self->watcher.fd, folder, CHANGES);
  if (number < 0) {
    return fail(L, "watch", folder);
  }
  lua_getiuservalue(L, 1, 1);
  lua_pushvalue(L, 2);
  lua_rawseti(L, -2, number);
  return succeed(L);
}

static bool has_event(struct watch *self) {
  if (self->open && self->start == self->end) {
    ssize_t size = read(self->watcher.fd, self->events, sizeof self->events);
    self->start = 0;
    self->end = size > 0 ? (size_t)size : 0;
    ev_io_start(mp_loop(), &self->watcher);
  }
  return self->open && self->start < self->end;
}

static int watch_next(lua_State *L) {
  struct watch *self = mp_self(L, WATCH);
  lua_settop(L, 1);
  lua_getiuservalue(L, 1, 1);
  for (; has_event(self); lua_settop(L, 2)) {
    struct inotify_event event;
    memcpy(&event, self->events + self->start, sizeof event);
    const char *name = self->events + self->start + sizeof event;
    self->start += sizeof event + event.len;
    lua_pushnil(L);
    if (event.mask & IN_IGNORED) {
      lua_rawseti(L, 2, event.wd);
    } else if ((event.mask & IN_Q_OVERFLOW) && lua_next(L, 2)) {
      return 1; // Events were lost, and a folder stands for them.
    } else if (event.len > 0 && lua_rawgeti(L, 2, event.wd) == LUA_TSTRING) {
      lua_pushfstring(L, "%s/%s", lua_tostring(L, -1), name);
      return 1;
    }
  }
  lua_pushnil(L);
  return 1;
}

static int watch_close(lua_State *L) {
  struct watch *self = mp_self(L, WATCH);
  if (self->open) {
    ev_io_stop(mp_loop(), &self->watcher);
    close(self->watcher.fd);
  }
  self->open = false;
  self->closed = true;
  mp_forget(&self->source);
  return 0;
}

int mp_open_files(lua_State *L) {
  static const luaL_Reg methods[] = {{"add", watch_add}, {"next", watch_next}, {"close", watch_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {
      {"kind", files_kind},
      {"list", files_list},
      {"make_folder", files_make_folder},
      {"temporary_folder", files_temporary_folder},
      {"remove", files_remove},
      {"absolute", files_absolute},
      {"watch", files_watch},
      {NULL, NULL},
  };
  mp_class(L, WATCH, methods);
  luaL_newlib(L, functions);
  return 1;
}

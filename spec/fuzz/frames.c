// Feeds bytes from Lua to the frame splitter.
#include "spec/fuzz/frames.h"

#include "bindings/amqp/frames.h"
#include "bindings/shared/object.h"

#define FEED "spec.Feed"

struct feed {
  struct mp_frames frames;
  struct mp_buffer input;
};

static int feed_close(lua_State *L) {
  struct feed *self = luaL_checkudata(L, 1, FEED);
  mp_frames_free(&self->frames);
  mp_buffer_free(&self->input);
  return 0;
}

static void collect_events(lua_State *L, struct feed *self, int events) {
  for (int count; (count = mp_frames_next(L, &self->frames, &self->input)) > 0;) {
    lua_createtable(L, count, 0);
    lua_insert(L, events + 1);
    for (; count > 0; count--) {
      lua_rawseti(L, events + 1, count);
    }
    lua_rawseti(L, events, (lua_Integer)lua_rawlen(L, events) + 1);
  }
}

static int frames(lua_State *L) {
  size_t size;
  const char *bytes = luaL_checklstring(L, 1, &size);
  size_t step = (size_t)luaL_checkinteger(L, 2);
  struct feed *self = mp_object(L, FEED, sizeof *self, 0);
  lua_toclose(L, -1);
  lua_newtable(L);
  for (size_t fed = 0; fed < size; fed += step) {
    if (!mp_buffer_append(&self->input, bytes + fed, size - fed < step ? size - fed : step)) {
      mp_no_memory(L);
    }
    collect_events(L, self, lua_gettop(L));
  }
  lua_pushstring(L, self->frames.error);
  return 2;
}

void add_frames(lua_State *L) {
  static const luaL_Reg methods[] = {{"close", feed_close}, {NULL, NULL}};
  mp_class(L, FEED, methods);
  lua_register(L, "frames", frames);
}

// `json.encode`: Lua values become a json-c tree, which json-c writes out.
#include "bindings/json/json.h"
#include "bindings/native.h"
#include "bindings/object.h"
#include "bindings/value.h"

#include <json.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_ROOM 64

// The key belongs to a Lua table. Nothing is collected meanwhile, since building the tree makes no Lua object.
struct node {
  const char *key;
  struct json_object *value;
};

// A stack of the nodes that have no parent yet. Whatever is on it when the call ends is released.
struct encoder {
  lua_State *L;
  int max_depth;
  size_t count, room;
  struct node *nodes;
  struct node first_nodes[FIRST_ROOM];
};

static void add_value(struct encoder *self, int depth, const struct mp_path *path);

// Pushes a null, for the caller to replace.
static struct node *add_node(struct encoder *self, const char *key) {
  if (self->count == self->room) {
    struct node *larger = malloc(2 * self->room * sizeof *larger);
    if (!larger) {
      mp_no_memory(self->L);
    }
    memcpy(larger, self->nodes, self->count * sizeof *larger);
    if (self->nodes != self->first_nodes) {
      free(self->nodes);
    }
    self->nodes = larger;
    self->room *= 2;
  }
  self->nodes[self->count] = (struct node){.key = key};
  return &self->nodes[self->count++];
}

static struct json_object *fill_node(struct encoder *self, struct json_object *value) {
  if (!value) {
    mp_no_memory(self->L);
  }
  return self->nodes[self->count - 1].value = value;
}

static struct json_object *new_number(lua_State *L, const struct mp_path *path) {
  if (lua_isinteger(L, -1)) {
    return json_object_new_int64(lua_tointeger(L, -1));
  }
  double number = lua_tonumber(L, -1);
  if (!isfinite(number)) {
    mp_refuse(L, path, "JSON has no NaN or infinity");
  }
  char text[MP_FLOAT_SIZE];
  return json_object_new_double_s(number, mp_spell_float(number, text));
}

static struct json_object *new_string(lua_State *L, const struct mp_path *path) {
  size_t size;
  const char *text = lua_tolstring(L, -1, &size);
  if (size >= INT_MAX / 8) {
    mp_refuse(L, path, "the string is too long for JSON");
  }
  if (!mp_is_utf8(text, size)) {
    mp_refuse(L, path, "the string is not UTF-8 (encode binary data as base64)");
  }
  return json_object_new_string_len(text, (int)size);
}

static void fill_array(struct encoder *self, lua_Integer length, int depth, const struct mp_path *path) {
  struct json_object *array = fill_node(self, json_object_new_array_ext(length > 0 ? (int)length : 1));
  for (struct mp_path item = {.parent = path, .index = 1}; item.index <= length; item.index++) {
    lua_rawgeti(self->L, -1, item.index);
    add_value(self, depth, &item);
    lua_pop(self->L, 1);
    if (json_object_array_add(array, self->nodes[self->count - 1].value) != 0) {
      mp_no_memory(self->L);
    }
    self->count--;
  }
}

static const char *check_key(lua_State *L, const struct mp_path *path) {
  size_t size;
  const char *key = mp_name(L, -2, &size, path);
  if (strlen(key) != size || !mp_is_utf8(key, size)) {
    mp_refuse(L, path, "a key holds a NUL or is not UTF-8");
  }
  return key;
}

// The fields that were null when the table was decoded, unless they have been set since.
static void add_nulls(struct encoder *self, const struct mp_path *path) {
  lua_State *L = self->L;
  int table = lua_gettop(L);
  if (lua_getmetatable(L, table)) {
    lua_pushvalue(L, 3);
    if (lua_rawget(L, -2) == LUA_TTABLE) {
      for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 2)) {
        const char *key = check_key(L, path);
        lua_pushvalue(L, -2);
        if (lua_rawget(L, table) == LUA_TNIL) {
          add_node(self, key);
        }
      }
    }
  }
  lua_settop(L, table);
}

static int by_key_downwards(const void *left, const void *right) {
  return strcmp(((const struct node *)right)->key, ((const struct node *)left)->key);
}

static void fill_object(struct encoder *self, int depth, const struct mp_path *path) {
  lua_State *L = self->L;
  struct json_object *object = fill_node(self, json_object_new_object());
  size_t first = self->count;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    add_value(self, depth, &(struct mp_path){.parent = path, .key = check_key(L, path)});
  }
  add_nulls(self, path);
  qsort(self->nodes + first, self->count - first, sizeof *self->nodes, by_key_downwards);
  for (; self->count > first; self->count--) {
    const struct node *node = &self->nodes[self->count - 1];
    if (json_object_object_add_ex(object, node->key, node->value,
                                  JSON_C_OBJECT_ADD_KEY_IS_NEW | JSON_C_OBJECT_KEY_IS_CONSTANT) != 0) {
      mp_no_memory(L);
    }
  }
}

// Pushes a node for the value on top of Lua's stack.
static void add_value(struct encoder *self, int depth, const struct mp_path *path) {
  lua_State *L = self->L;
  add_node(self, path->key);
  int type = lua_type(L, -1);
  if (type == LUA_TSTRING) {
    fill_node(self, new_string(L, path));
  } else if (type == LUA_TNUMBER) {
    fill_node(self, new_number(L, path));
  } else if (type == LUA_TBOOLEAN) {
    fill_node(self, json_object_new_boolean(lua_toboolean(L, -1)));
  } else if (type == LUA_TTABLE) {
    mp_descend(L, depth + 1, self->max_depth, path);
    lua_Integer length = mp_list_length(L, -1, path);
    if (length >= 0) {
      fill_array(self, length, depth + 1, path);
    } else {
      fill_object(self, depth + 1, path);
    }
  } else if (type != LUA_TNIL && !mp_is_null(L, -1)) {
    mp_refuse(L, path, "JSON cannot hold a %s", lua_typename(L, type));
  }
}

static int encode(lua_State *L) {
  struct encoder *self = lua_touserdata(L, 1);
  lua_pushliteral(L, MP_JSON_NULLS);
  lua_pushvalue(L, 2);
  add_value(self, 0, &(struct mp_path){.key = "value"});
  size_t size;
  int flags = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
  const char *text = json_object_to_json_string_length(self->nodes[0].value, flags, &size);
  if (!text) {
    mp_no_memory(L);
  }
  lua_pushlstring(L, text, size);
  return 1;
}

static int json_encode(lua_State *L) {
  struct encoder self;
  self.L = L;
  self.max_depth = mp_depth_argument(L, 2);
  self.count = 0;
  self.room = FIRST_ROOM;
  self.nodes = self.first_nodes;
  lua_settop(L, 1);
  int status = mp_try(L, encode, &self, 1);
  for (size_t i = 0; i < self.count; i++) {
    json_object_put(self.nodes[i].value);
  }
  if (self.nodes != self.first_nodes) {
    free(self.nodes);
  }
  return mp_outcome(L, status);
}

void mp_add_json_encode(lua_State *L) {
  lua_pushcfunction(L, json_encode);
  lua_setfield(L, -2, "encode");
}

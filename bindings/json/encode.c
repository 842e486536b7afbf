// `json.encode`: Lua values are written straight into a buffer.
#include "bindings/json/json.h"
#include "bindings/native.h"
#include "bindings/shared/object.h"
#include "bindings/shared/value.h"
#include "runtime/buffer.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// Where the stack holds MP_JSON_NULLS, which is pushed once so that writing never has to.
#define NULLS_NAME 3

// Where `"key":value,` lies in the text. The key belongs to a Lua table; nothing is collected meanwhile, since writing
// makes no Lua object.
struct field {
  const char *key;
  size_t start, size;
};

struct encoder {
  lua_State *L;
  int max_depth;
  struct mp_buffer text;
  struct mp_buffer fields; // Those of the objects that are still open.
};

static void put_value(struct encoder *self, int depth, const struct mp_path *path);

static inline void put(struct encoder *self, const char *bytes, size_t size) {
  if (!mp_buffer_append(&self->text, bytes, size)) {
    mp_no_memory(self->L);
  }
}

static inline void put_text(struct encoder *self, const char *text) {
  put(self, text, strlen(text));
}

// Each item is written with a comma after it, and the bracket takes the place of the last one.
static void put_end(struct encoder *self, const char *bracket) {
  self->text.end -= self->text.data[self->text.end - 1] == ',';
  put(self, bracket, 1);
}

static void put_number(struct encoder *self, const struct mp_path *path) {
  char text[MP_NUMBER_SIZE];
  if (lua_isinteger(self->L, -1)) {
    const char *digits = mp_spell_integer(lua_tointeger(self->L, -1), text + sizeof text);
    put(self, digits, (size_t)(text + sizeof text - digits));
  } else if (isfinite(lua_tonumber(self->L, -1))) {
    put_text(self, mp_spell_float(lua_tonumber(self->L, -1), text));
  } else {
    mp_refuse(self->L, path, "JSON has no NaN or infinity");
  }
}

static void put_escape(struct encoder *self, unsigned char c) {
  static const char letters[] = {
      ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
  if (letters[c]) {
    put(self, (char[]){'\\', letters[c]}, 2);
  } else {
    put(self, (char[]){'\\', 'u', '0', '0', (char)('0' + c / 16), "0123456789abcdef"[c % 16]}, 6);
  }
}

// False if the text is not UTF-8.
static bool put_string(struct encoder *self, const char *text, size_t size) {
  put_text(self, "\"");
  size_t written = 0;
  for (size_t at = 0; (at += mp_plain_span(text + at, size - at)) < size;) {
    if ((unsigned char)text[at] < 0x80) {
      put(self, text + written, at - written);
      put_escape(self, (unsigned char)text[at]);
      written = ++at;
    } else {
      size_t character = mp_character_size(text + at);
      if (character == 0) {
        return false;
      }
      at += character;
    }
  }
  put(self, text + written, size - written);
  put_text(self, "\"");
  return true;
}

static void put_array(struct encoder *self, lua_Integer length, int depth, const struct mp_path *path) {
  put_text(self, "[");
  for (struct mp_path item = {.parent = path, .index = 1}; item.index <= length; item.index++) {
    lua_rawgeti(self->L, -1, item.index);
    put_value(self, depth, &item);
    put_text(self, ",");
    lua_pop(self->L, 1);
  }
  put_end(self, "]");
}

// Writes the key and the value that are on top of the stack.
static void put_field(struct encoder *self, int depth, const struct mp_path *path) {
  size_t size;
  struct field field = {.key = mp_name(self->L, -2, &size, path), .start = self->text.end};
  if (strlen(field.key) != size || !put_string(self, field.key, size)) {
    mp_refuse(self->L, path, "a key holds a NUL or is not UTF-8");
  }
  put_text(self, ":");
  put_value(self, depth, &(struct mp_path){.parent = path, .key = field.key});
  put_text(self, ",");
  field.size = self->text.end - field.start;
  if (!mp_buffer_append(&self->fields, &field, sizeof field)) {
    mp_no_memory(self->L);
  }
}

// The fields that were null when the table was decoded, unless they have been set since.
static void put_nulls(struct encoder *self, int depth, const struct mp_path *path) {
  lua_State *L = self->L;
  int table = lua_gettop(L);
  if (lua_getmetatable(L, table)) {
    lua_pushvalue(L, NULLS_NAME);
    if (lua_rawget(L, -2) == LUA_TTABLE) {
      for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        lua_copy(L, -2, -1);
        if (lua_rawget(L, table) == LUA_TNIL) {
          put_field(self, depth, path);
        }
      }
    }
    lua_settop(L, table);
  }
}

static int by_key(const void *left, const void *right) {
  return strcmp(((const struct field *)left)->key, ((const struct field *)right)->key);
}

// Rewrites the end of the text, where these fields lie, in the order of their keys.
static void sort_fields(struct encoder *self, struct field *fields, size_t count) {
  size_t start = fields[0].start;
  size_t size = self->text.end - start;
  char *sorted = mp_buffer_reserve(&self->text, size);
  if (!sorted) {
    mp_no_memory(self->L);
  }
  qsort(fields, count, sizeof *fields, by_key);
  char *at = sorted;
  for (size_t i = 0; i < count; i++) {
    at = mempcpy(at, self->text.data + fields[i].start, fields[i].size);
  }
  memcpy(self->text.data + start, sorted, size);
}

static void put_object(struct encoder *self, int depth, const struct mp_path *path) {
  size_t first = self->fields.end;
  put_text(self, "{");
  for (lua_pushnil(self->L); lua_next(self->L, -2); lua_pop(self->L, 1)) {
    put_field(self, depth, path);
  }
  put_nulls(self, depth, path);
  size_t count = (self->fields.end - first) / sizeof(struct field);
  if (count > 1) {
    sort_fields(self, (struct field *)(self->fields.data + first), count);
  }
  self->fields.end = first;
  put_end(self, "}");
}

// Writes the value on top of the stack.
static void put_value(struct encoder *self, int depth, const struct mp_path *path) {
  lua_State *L = self->L;
  int type = lua_type(L, -1);
  if (type == LUA_TSTRING) {
    size_t size;
    const char *text = lua_tolstring(L, -1, &size);
    if (size >= INT_MAX / 8) {
      mp_refuse(L, path, "the string is too long for JSON");
    }
    if (!put_string(self, text, size)) {
      mp_refuse(L, path, "the string is not UTF-8 (encode binary data as base64)");
    }
  } else if (type == LUA_TNUMBER) {
    put_number(self, path);
  } else if (type == LUA_TBOOLEAN) {
    put_text(self, lua_toboolean(L, -1) ? "true" : "false");
  } else if (type == LUA_TTABLE) {
    mp_descend(L, depth + 1, self->max_depth, path);
    lua_Integer length = mp_list_length(L, -1, path);
    if (length >= 0) {
      put_array(self, length, depth + 1, path);
    } else {
      put_object(self, depth + 1, path);
    }
  } else if (type == LUA_TNIL || mp_is_null(L, -1)) {
    put_text(self, "null");
  } else {
    mp_refuse(L, path, "JSON cannot hold a %s", lua_typename(L, type));
  }
}

static int encode(lua_State *L) {
  struct encoder *self = lua_touserdata(L, 1);
  lua_pushliteral(L, MP_JSON_NULLS);
  lua_pushvalue(L, 2);
  put_value(self, 0, &(struct mp_path){.key = "value"});
  lua_pushlstring(L, self->text.data, self->text.end);
  return 1;
}

static int json_encode(lua_State *L) {
  struct encoder self = {.L = L, .max_depth = mp_depth_argument(L, 2)};
  lua_settop(L, 1);
  int status = mp_try(L, encode, &self, 1);
  mp_buffer_free(&self.text);
  mp_buffer_free(&self.fields);
  return mp_outcome(L, status);
}

void mp_add_json_encode(lua_State *L) {
  lua_pushcfunction(L, json_encode);
  lua_setfield(L, -2, "encode");
}

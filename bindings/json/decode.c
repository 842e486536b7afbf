// `json.decode`: json-c parses, and its tree becomes Lua values.
#include "bindings/json/json.h"
#include "bindings/native.h"
#include "bindings/object.h"
#include "bindings/value.h"

#include <json.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BOM "\xEF\xBB\xBF"
// A tokener keeps a buffer as long as the longest string that it has seen.
#define KEEP_TOKENER_BELOW 65536

// No Lua code runs while it parses, so one serves every call.
static struct json_tokener *tokener;

static void push_value(lua_State *L, struct json_object *value);

static void push_array(lua_State *L, struct json_object *array) {
  size_t count = json_object_array_length(array);
  mp_push_list(L, (int)count);
  for (size_t i = 0; i < count; i++) {
    push_value(L, json_object_array_get_idx(array, i));
    lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
}

static void remember_null(lua_State *L, const char *key) {
  if (!lua_getmetatable(L, -1)) {
    lua_createtable(L, 0, 1);
    lua_pushvalue(L, -1);
    lua_setmetatable(L, -3);
  }
  luaL_getsubtable(L, -1, MP_JSON_NULLS);
  lua_pushboolean(L, true);
  lua_setfield(L, -2, key);
  lua_pop(L, 2);
}

static void push_object(lua_State *L, struct json_object *object) {
  lua_createtable(L, 0, json_object_object_length(object));
  for (struct lh_entry *entry = json_object_get_object(object)->head; entry; entry = entry->next) {
    const char *key = lh_entry_k(entry);
    if (lh_entry_v(entry)) {
      lua_pushlstring(L, key, strlen(key));
      push_value(L, lh_entry_v(entry));
      lua_rawset(L, -3);
    } else {
      remember_null(L, key);
    }
  }
}

static void push_value(lua_State *L, struct json_object *value) {
  switch (json_object_get_type(value)) {
  case json_type_null:
    mp_push_null(L);
    break;
  case json_type_boolean:
    lua_pushboolean(L, json_object_get_boolean(value));
    break;
  case json_type_int:
    lua_pushinteger(L, json_object_get_int64(value));
    break;
  case json_type_double:
    if (!isfinite(json_object_get_double(value))) {
      luaL_error(L, "a number is too large for a float (send it as a string)");
    }
    lua_pushnumber(L, json_object_get_double(value));
    break;
  case json_type_string:
    lua_pushlstring(L, json_object_get_string(value), (size_t)json_object_get_string_len(value));
    break;
  case json_type_array:
    luaL_checkstack(L, 8, NULL);
    push_array(L, value);
    break;
  case json_type_object:
    luaL_checkstack(L, 8, NULL);
    push_object(L, value);
    break;
  }
}

static int push_tree(lua_State *L) {
  push_value(L, lua_touserdata(L, 1));
  return 1;
}

// The UTF-16 unit that the escape at `at` spells, or 0.
static long escaped_unit(const char *at) {
  char digits[5] = "";
  if (at[0] == '\\' && at[1] == 'u' && strnlen(at + 2, 4) == 4) {
    memcpy(digits, at + 2, 4);
  }
  return strtol(digits, NULL, 16);
}

// json-c 0.16 loses an escaped character whose low 16 bits look like a surrogate, such as U+2D800, so those are
// handed to it as UTF-8. If there is one, the new text is pushed.
static const char *unescape_pairs(lua_State *L, const char *text, size_t *size) {
  const char *end = text + *size;
  const char *copied = text;
  luaL_Buffer mended;
  for (const char *at = text; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
    long high = escaped_unit(at);
    long low = (high & 0xFC3E) == 0xD836 ? escaped_unit(at + 6) : 0;
    if ((low & 0xFC00) == 0xDC00) {
      if (copied == text) {
        luaL_buffinit(L, &mended);
      }
      luaL_addlstring(&mended, copied, (size_t)(at - copied));
      lua_pushfstring(L, "%U", 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF));
      luaL_addvalue(&mended);
      copied = at + 12;
      at = copied - 2;
    }
  }
  if (copied == text) {
    return text;
  }
  luaL_addlstring(&mended, copied, (size_t)(end - copied));
  luaL_pushresult(&mended);
  return lua_tolstring(L, -1, size);
}

static const char *parse(lua_State *L, const char *text, size_t size, struct json_object **tree, size_t *offset) {
  text = unescape_pairs(L, text, &size);
  if (!tokener && !(tokener = json_tokener_new_ex(MP_MAX_DEPTH + 1))) {
    mp_no_memory(L);
  }
  // The closing NUL tells json-c that a number at the end is whole.
  *tree = json_tokener_parse_ex(tokener, text, (int)size + 1);
  enum json_tokener_error error = json_tokener_get_error(tokener);
  *offset = json_tokener_get_parse_end(tokener);
  if (error != json_tokener_success || size >= KEEP_TOKENER_BELOW) {
    json_tokener_free(tokener);
    tokener = NULL;
  } else {
    json_tokener_reset(tokener);
  }
  if (error == json_tokener_success && *offset < size) {
    json_object_put(*tree);
    return "more text follows the value";
  }
  return error == json_tokener_success ? NULL : json_tokener_error_desc(error);
}

static int json_decode(lua_State *L) {
  size_t size;
  const char *text = luaL_checklstring(L, 1, &size);
  int depth = mp_depth_argument(L, 2);
  size_t start = strncmp(text, BOM, strlen(BOM)) == 0 ? strlen(BOM) : 0;
  size_t offset = 0;
  struct json_object *tree = NULL;
  const char *reason = size >= INT_MAX ? "over 2 GiB" : mp_json_check(text + start, size - start, depth, &offset);
  reason = reason ? reason : parse(L, text + start, size - start, &tree, &offset);
  if (reason) {
    size_t byte = start + offset < size ? start + offset + 1 : size;
    return mp_fail(L, "%s at byte %I", lua_pushfstring(L, reason, depth), (lua_Integer)byte);
  }
  int status = mp_try(L, push_tree, tree, 1);
  json_object_put(tree);
  return mp_outcome(L, status);
}

void mp_add_json_decode(lua_State *L) {
  lua_pushcfunction(L, json_decode);
  lua_setfield(L, -2, "decode");
}

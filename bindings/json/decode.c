// `json.decode`: the parser's tokens become Lua values. Each table is made at its final size.
#include "bindings/json/json.h"
#include "bindings/json/parse.h"
#include "bindings/native.h"
#include "bindings/shared/object.h"
#include "bindings/shared/value.h"

#include <glib.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BOM "\xEF\xBB\xBF"
#define ESCAPE_SIZE 6

struct decoder {
  struct mp_json_parse parse;
  const struct mp_json_token *next;
  bool exact, beyond_ascii;
};

static void push_value(lua_State *L, struct decoder *self);

static void refuse(lua_State *L, const struct decoder *self, const char *reason, size_t offset) {
  size_t byte = offset < self->parse.size ? offset + 1 : self->parse.size;
  lua_pushfstring(L, "%s at byte %I", lua_pushfstring(L, reason, self->parse.max_depth), (lua_Integer)byte);
  lua_error(L);
}

static void push_number(lua_State *L, const struct decoder *self, const struct mp_json_token *token) {
  const char *text = self->parse.text + token->offset;
  bool negative = *text == '-';
  bool fits = true;
  lua_Integer integer = 0;
  const char *at = text + negative;
  for (; *at >= '0' && *at <= '9'; at++) {
    int digit = negative ? '0' - *at : *at - '0';
    fits = fits && !__builtin_mul_overflow(integer, 10, &integer) && !__builtin_add_overflow(integer, digit, &integer);
  }
  bool whole = at == text + token->size;
  if (whole && fits) {
    lua_pushinteger(L, integer);
    return;
  }
  if (self->exact) {
    lua_pushlstring(L, text, token->size);
    return;
  }
  if (whole) {
    refuse(L, self, "an integer does not fit in 64 bits (send it as a string, or read it with `numbers = \"exact\"`)",
           token->offset);
  }
  double number = g_ascii_strtod(text, NULL);
  if (!isfinite(number)) {
    refuse(L, self, MP_FLOAT_TOO_LARGE, token->offset);
  }
  lua_pushnumber(L, number);
}

static void push_array(lua_State *L, struct decoder *self, int size) {
  mp_push_list(L, size);
  for (int index = 1; index <= size; index++) {
    push_value(L, self);
    lua_rawseti(L, -2, index);
  }
}

// Notes that the key on top of the stack is null in the table below it.
static void remember_null(lua_State *L) {
  if (!lua_getmetatable(L, -2)) {
    lua_createtable(L, 0, 1);
    lua_pushvalue(L, -1);
    lua_setmetatable(L, -4);
  }
  luaL_getsubtable(L, -1, MP_JSON_NULLS);
  lua_pushvalue(L, -3);
  lua_pushboolean(L, true);
  lua_rawset(L, -3);
  lua_pop(L, 2);
}

static void push_object(lua_State *L, struct decoder *self, int size) {
  lua_createtable(L, 0, size);
  for (int i = 0; i < size; i++) {
    const struct mp_json_token *key = self->next++;
    if (strlen(lua_pushlstring(L, self->parse.text + key->offset, key->size)) != key->size) {
      refuse(L, self, "a key holds a NUL", key->offset - 1);
    }
    if (self->next->kind == MP_NULL) {
      self->next++;
      remember_null(L);
      lua_pushnil(L); // Of two fields with one key, the later counts.
    } else {
      push_value(L, self);
    }
    lua_rawset(L, -3);
  }
}

static void push_value(lua_State *L, struct decoder *self) {
  const struct mp_json_token *token = self->next++;
  switch (token->kind) {
  case MP_NULL:
    mp_push_null(L);
    break;
  case MP_FALSE:
  case MP_TRUE:
    lua_pushboolean(L, token->kind == MP_TRUE);
    break;
  case MP_NUMBER:
    push_number(L, self, token);
    break;
  case MP_STRING:
    lua_pushlstring(L, self->parse.text + token->offset, token->size);
    break;
  case MP_ARRAY:
    luaL_checkstack(L, 8, NULL);
    push_array(L, self, (int)token->size);
    break;
  case MP_OBJECT:
    luaL_checkstack(L, 8, NULL);
    push_object(L, self, (int)token->size);
    break;
  }
}

enum half { NEITHER, HIGH, LOW };

// Which half of a UTF-16 pair the escape at `at` spells.
static enum half escaped_half(const char *at) {
  if (at[0] != '\\' || at[1] != 'u' || g_ascii_tolower(at[2]) != 'd' || g_ascii_xdigit_value(at[3]) < 8 ||
      !g_ascii_isxdigit(at[4]) || !g_ascii_isxdigit(at[5])) {
    return NEITHER;
  }
  return g_ascii_xdigit_value(at[3]) < 0xC ? HIGH : LOW;
}

// JavaScript and Java write half a pair when a text was cut inside an emoji. It becomes the replacement character.
static void replace_lone_halves(char *text, size_t size) {
  const char *end = text + size;
  for (char *at = text; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
    enum half half = escaped_half(at);
    if (half == HIGH && escaped_half(at + ESCAPE_SIZE) == LOW) {
      at += ESCAPE_SIZE;
    } else if (half != NEITHER) {
      memcpy(at, "\\ufffd", ESCAPE_SIZE); // NOLINT(bugprone-not-null-terminated-result): the text goes on.
    }
  }
}

// Python writes these values unless it is told `allow_nan=False`.
static const char *foreign_value(const char *at) {
  if (g_str_has_prefix(at, "NaN")) {
    return "JSON has no NaN (have the sender write null)";
  }
  return g_str_has_prefix(at + (*at == '-'), "Infinity") ? "JSON has no Infinity (have the sender write null)" : NULL;
}

static int decode(lua_State *L) {
  struct decoder *self = lua_touserdata(L, 1);
  struct mp_json_parse *parse = &self->parse;
  const char *text = lua_tolstring(L, 2, &parse->size);
  if (parse->size >= INT_MAX) {
    refuse(L, self, "over 2 GiB", 0);
  }
  if (!(parse->text = malloc(parse->size + MP_JSON_PADDING))) {
    mp_no_memory(L);
  }
  memset(mempcpy(parse->text, text, parse->size), 0, MP_JSON_PADDING);
  // Both changes keep every byte in its place, for the errors that name one.
  if (strncmp(text, BOM, strlen(BOM)) == 0) {
    memset(parse->text, ' ', strlen(BOM));
  }
  replace_lone_halves(parse->text, parse->size);
  if (!mp_parse_json(parse)) {
    mp_no_memory(L);
  }
  size_t valid = mp_utf8_span(text, parse->offset, &self->beyond_ascii);
  if (valid < parse->offset) {
    refuse(L, self, "the text is not UTF-8", valid);
  }
  if (parse->reason) {
    const char *reason = foreign_value(text + parse->offset);
    refuse(L, self, reason ? reason : parse->reason, parse->offset);
  }
  self->next = (const struct mp_json_token *)parse->tokens.data;
  push_value(L, self);
  return 1;
}

static int decode_arguments(lua_State *L, bool tell_of_ascii) {
  luaL_checkstring(L, 1);
  struct decoder self = {.parse.max_depth = mp_depth_argument(L, 2), .exact = lua_toboolean(L, 3)};
  int status = mp_try(L, decode, &self, 1);
  free(self.parse.text);
  mp_buffer_free(&self.parse.tokens);
  if (status == LUA_OK && tell_of_ascii && self.beyond_ascii) {
    lua_pushnil(L);
    lua_pushboolean(L, true);
    return 3;
  }
  return mp_outcome(L, status);
}

static int json_decode(lua_State *L) {
  return decode_arguments(L, false);
}

static int json_decode_body(lua_State *L) {
  return decode_arguments(L, true);
}

void mp_add_json_decode(lua_State *L) {
  lua_pushcfunction(L, json_decode);
  lua_setfield(L, -2, "decode");
  lua_pushcfunction(L, json_decode_body);
  lua_setfield(L, -2, "decode_body");
}

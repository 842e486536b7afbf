// AMQP field tables, from Lua values and to them.
#include "bindings/amqp/codec.h"
#include "bindings/shared/object.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define KINDS "tbBsuIilLfdDSATFVx"
#define POOL_PAGE 1000
// No encoded value is longer than this, apart from the content of a string or a container.
#define VALUE_SIZE 9

static const char TYPED;

void mp_conversion_open(struct mp_conversion *self, int max_depth) {
  *self = (struct mp_conversion){.max_depth = max_depth};
  init_amqp_pool(&self->pool, POOL_PAGE);
}

void mp_conversion_close(struct mp_conversion *self) {
  empty_amqp_pool(&self->pool);
}

void mp_check_codec(lua_State *L, int status) {
  if (status == AMQP_STATUS_NO_MEMORY) {
    mp_no_memory(L);
  }
  if (status < 0) {
    luaL_error(L, "%s", amqp_error_string2(status));
  }
}

amqp_bytes_t mp_to_bytes(lua_State *L, size_t longest, const struct mp_path *path) {
  if (lua_type(L, -1) != LUA_TSTRING) {
    mp_refuse(L, path, "must be a string, not a %s", luaL_typename(L, -1));
  }
  amqp_bytes_t bytes;
  bytes.bytes = (void *)lua_tolstring(L, -1, &bytes.len);
  if (bytes.len > longest) {
    mp_refuse(L, path, "is %I bytes long, and AMQP allows %I", (lua_Integer)bytes.len, (lua_Integer)longest);
  }
  return bytes;
}

lua_Integer mp_to_integer(lua_State *L, lua_Integer lowest, lua_Integer highest, const struct mp_path *path) {
  int whole = 0;
  lua_Integer number = lua_type(L, -1) == LUA_TNUMBER ? lua_tointegerx(L, -1, &whole) : 0;
  if (!whole || number < lowest || number > highest) {
    mp_refuse(L, path, "must be an integer from %I to %I", lowest, highest);
  }
  return number;
}

static void expect(lua_State *L, int type, const struct mp_path *path) {
  if (lua_type(L, -1) != type) {
    mp_refuse(L, path, "must be a %s, not a %s", lua_typename(L, type), luaL_typename(L, -1));
  }
}

static void *allocate(lua_State *L, struct mp_conversion *self, size_t size) {
  void *block = amqp_pool_alloc(&self->pool, size > 0 ? size : 1);
  if (!block) {
    mp_no_memory(L);
  }
  return block;
}

static amqp_field_value_t to_value(lua_State *L, struct mp_conversion *self, int depth, const struct mp_path *path);

static amqp_array_t to_array(lua_State *L, struct mp_conversion *self, int depth, const struct mp_path *path) {
  expect(L, LUA_TTABLE, path);
  mp_descend(L, depth, self->max_depth, path);
  lua_Integer length = mp_list_length(L, -1, path);
  lua_pushnil(L);
  if (length < 0 && lua_next(L, -2)) {
    mp_refuse(L, path, "must be a list");
  }
  lua_pop(L, length >= 0);
  amqp_array_t array = {.num_entries = length > 0 ? (int)length : 0};
  array.entries = allocate(L, self, (size_t)array.num_entries * sizeof *array.entries);
  for (int i = 0; i < array.num_entries; i++) {
    lua_rawgeti(L, -1, i + 1);
    array.entries[i] = to_value(L, self, depth, &(struct mp_path){.parent = path, .index = i + 1});
    lua_pop(L, 1);
  }
  return array;
}

static int by_key(const void *left, const void *right) {
  amqp_bytes_t a = ((const amqp_table_entry_t *)left)->key;
  amqp_bytes_t b = ((const amqp_table_entry_t *)right)->key;
  int order = memcmp(a.bytes, b.bytes, a.len < b.len ? a.len : b.len);
  return order != 0 ? order : (int)a.len - (int)b.len;
}

static amqp_table_t to_table(lua_State *L, struct mp_conversion *self, int depth, const struct mp_path *path) {
  expect(L, LUA_TTABLE, path);
  mp_descend(L, depth, self->max_depth, path);
  size_t count = 0;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    count++;
  }
  amqp_table_t table = {.entries = allocate(L, self, count * sizeof *table.entries)};
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    if (lua_type(L, -2) != LUA_TSTRING) {
      mp_refuse(L, path, "must have only string keys");
    }
    amqp_table_entry_t *entry = &table.entries[table.num_entries++];
    entry->key.bytes = (void *)lua_tolstring(L, -2, &entry->key.len);
    struct mp_path field = {.parent = path, .key = entry->key.bytes};
    // rabbitmq-c would write the low byte of the length, and the broker would close the connection.
    if (entry->key.len > MP_SHORT_STRING) {
      mp_refuse(L, &field, "the name is %I bytes long, and AMQP allows 255", (lua_Integer)entry->key.len);
    }
    self->size += 1 + entry->key.len;
    entry->value = to_value(L, self, depth, &field);
  }
  qsort(table.entries, count, sizeof *table.entries, by_key);
  return table;
}

static amqp_decimal_t to_decimal(lua_State *L, const struct mp_path *path) {
  expect(L, LUA_TTABLE, path);
  lua_rawgeti(L, -1, 1);
  amqp_decimal_t decimal = {.value = (uint32_t)mp_to_integer(L, 0, UINT32_MAX, path)};
  lua_rawgeti(L, -2, 2);
  decimal.decimals = (uint8_t)mp_to_integer(L, 0, UINT8_MAX, path);
  lua_pop(L, 2);
  return decimal;
}

// Erlang has no such floats, so the broker would close the connection each time the message was tried.
static double to_finite(lua_State *L, const struct mp_path *path) {
  expect(L, LUA_TNUMBER, path);
  double number = lua_tonumber(L, -1);
  if (!isfinite(number)) {
    mp_refuse(L, path, "is infinite or not a number, which RabbitMQ cannot read");
  }
  return number;
}

static float to_single(lua_State *L, const struct mp_path *path) {
  double number = to_finite(L, path);
  if (fabs(number) > FLT_MAX) {
    mp_refuse(L, path, "is too large for a 32-bit float");
  }
  return (float)number;
}

static amqp_field_value_t to_kind(lua_State *L, struct mp_conversion *self, char kind, int depth,
                                  const struct mp_path *path) {
  amqp_field_value_t field = {.kind = (uint8_t)kind};
  self->size += VALUE_SIZE;
  switch (kind) {
  case 't':
    expect(L, LUA_TBOOLEAN, path);
    field.value.boolean = lua_toboolean(L, -1);
    break;
  case 'b':
    field.value.i8 = (int8_t)mp_to_integer(L, INT8_MIN, INT8_MAX, path);
    break;
  case 'B':
    field.value.u8 = (uint8_t)mp_to_integer(L, 0, UINT8_MAX, path);
    break;
  case 's':
    field.value.i16 = (int16_t)mp_to_integer(L, INT16_MIN, INT16_MAX, path);
    break;
  case 'u':
    field.value.u16 = (uint16_t)mp_to_integer(L, 0, UINT16_MAX, path);
    break;
  case 'I':
    field.value.i32 = (int32_t)mp_to_integer(L, INT32_MIN, INT32_MAX, path);
    break;
  case 'i':
    field.value.u32 = (uint32_t)mp_to_integer(L, 0, UINT32_MAX, path);
    break;
  case 'l':
  case 'L':
  case 'T':
    field.value.i64 = mp_to_integer(L, INT64_MIN, INT64_MAX, path);
    break;
  case 'f':
    field.value.f32 = to_single(L, path);
    break;
  case 'd':
    field.value.f64 = to_finite(L, path);
    break;
  case 'D':
    field.value.decimal = to_decimal(L, path);
    break;
  case 'S':
  case 'x':
    field.value.bytes = mp_to_bytes(L, INT_MAX, path);
    self->size += field.value.bytes.len;
    break;
  case 'A':
    field.value.array = to_array(L, self, depth + 1, path);
    break;
  case 'F':
    field.value.table = to_table(L, self, depth + 1, path);
    break;
  case 'V':
    break;
  default:
    mp_refuse(L, path, "the kind must be one of the letters " KINDS);
  }
  return field;
}

// Reads a field without pushing its name, which could start a collection.
static int get_typed_field(lua_State *L, int typed, lua_Integer name) {
  lua_getmetatable(L, typed);
  lua_rawgeti(L, -1, name);
  lua_remove(L, -2);
  return lua_rawget(L, typed);
}

static amqp_field_value_t to_value(lua_State *L, struct mp_conversion *self, int depth, const struct mp_path *path) {
  int top = lua_gettop(L);
  int type = lua_type(L, top);
  const char *kind = "V";
  if (type == LUA_TSTRING) {
    kind = "S";
  } else if (type == LUA_TNUMBER) {
    kind = lua_isinteger(L, top) ? "l" : "d";
  } else if (type == LUA_TBOOLEAN) {
    kind = "t";
  } else if (type == LUA_TTABLE && mp_has_mark(L, top, &TYPED)) {
    kind = get_typed_field(L, top, 1) == LUA_TSTRING ? lua_tostring(L, -1) : "";
    get_typed_field(L, top, 2);
  } else if (type == LUA_TTABLE) {
    kind = mp_list_length(L, top, path) >= 0 ? "A" : "F";
  } else if (!mp_is_null(L, top)) {
    mp_refuse(L, path, "a header cannot hold a %s", lua_typename(L, type));
  }
  amqp_field_value_t field = to_kind(L, self, *kind, depth, path);
  lua_settop(L, top);
  return field;
}

amqp_table_t mp_to_table(lua_State *L, struct mp_conversion *self, const struct mp_path *path) {
  return to_kind(L, self, 'F', 0, path).value.table;
}

void mp_push_bytes(lua_State *L, amqp_bytes_t bytes) {
  lua_pushlstring(L, bytes.bytes, bytes.len);
}

// Wraps the value on top of the stack.
static void make_typed(lua_State *L, char kind) {
  lua_createtable(L, 0, 2);
  lua_insert(L, -2);
  lua_setfield(L, -2, "value");
  lua_pushlstring(L, &kind, 1);
  lua_setfield(L, -2, "kind");
  lua_rawgetp(L, LUA_REGISTRYINDEX, &TYPED);
  lua_setmetatable(L, -2);
}

static void push_decimal(lua_State *L, amqp_decimal_t decimal, bool exact) {
  if (!exact) {
    lua_pushnumber(L, decimal.value / pow(10, decimal.decimals));
    return;
  }
  lua_createtable(L, 2, 0);
  lua_pushinteger(L, decimal.value);
  lua_rawseti(L, -2, 1);
  lua_pushinteger(L, decimal.decimals);
  lua_rawseti(L, -2, 2);
}

static lua_Integer integer_of(const amqp_field_value_t *field) {
  switch (field->kind) {
  case 'b':
    return field->value.i8;
  case 'B':
    return field->value.u8;
  case 's':
    return field->value.i16;
  case 'u':
    return field->value.u16;
  case 'I':
    return field->value.i32;
  case 'i':
    return field->value.u32;
  default:
    return field->value.i64;
  }
}

static void push_value(lua_State *L, const struct mp_conversion *self, const amqp_field_value_t *field) {
  char kind = (char)field->kind;
  if (kind == 'S' || kind == 'x') {
    mp_push_bytes(L, field->value.bytes);
  } else if (kind == 't') {
    lua_pushboolean(L, field->value.boolean);
  } else if (kind == 'f' || kind == 'd') {
    lua_pushnumber(L, kind == 'f' ? field->value.f32 : field->value.f64);
  } else if (kind == 'D') {
    push_decimal(L, field->value.decimal, self->exact);
  } else if (kind == 'V') {
    mp_push_null(L);
  } else if (kind == 'F') {
    mp_push_table(L, self, &field->value.table);
  } else if (kind == 'A') {
    luaL_checkstack(L, 8, NULL);
    mp_push_list(L, field->value.array.num_entries);
    for (int i = 0; i < field->value.array.num_entries; i++) {
      push_value(L, self, &field->value.array.entries[i]);
      lua_rawseti(L, -2, i + 1);
    }
  } else if ((kind == 'L' || kind == 'T') && field->value.i64 < 0 && !self->exact) {
    lua_pushnumber(L, (double)field->value.u64);
  } else {
    lua_pushinteger(L, integer_of(field));
  }
  if (self->exact && !strchr("tldSAFV", kind)) {
    make_typed(L, kind);
  }
}

void mp_push_table(lua_State *L, const struct mp_conversion *self, const amqp_table_t *table) {
  luaL_checkstack(L, 8, NULL);
  lua_createtable(L, 0, table->num_entries);
  for (int i = 0; i < table->num_entries; i++) {
    mp_push_bytes(L, table->entries[i].key);
    push_value(L, self, &table->entries[i].value);
    lua_rawset(L, -3);
  }
}

static int amqp_typed(lua_State *L) {
  const char *kind = luaL_checkstring(L, 1);
  luaL_argcheck(L, strlen(kind) == 1 && strchr(KINDS, *kind), 1, "must be one of the letters " KINDS);
  lua_settop(L, 2);
  make_typed(L, *kind);
  return 1;
}

void mp_add_typed(lua_State *L) {
  mp_make_mark(L, &TYPED, "amqp.typed");
  lua_rawgetp(L, LUA_REGISTRYINDEX, &TYPED);
  lua_pushliteral(L, "kind");
  lua_rawseti(L, -2, 1);
  lua_pushliteral(L, "value");
  lua_rawseti(L, -2, 2);
  lua_pop(L, 1);
  lua_pushcfunction(L, amqp_typed);
  lua_setfield(L, -2, "typed");
}

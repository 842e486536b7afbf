// `native.amqp`: message properties and whole tables, as bytes and back.
#include "bindings/amqp/codec.h"
#include "bindings/native.h"
#include "bindings/shared/object.h"
#include "bindings/system/traceparent.h"

#include <limits.h>
#include <stddef.h>
#include <string.h>

enum form { TEXT, TABLE, OCTET, TIME };

// In the order of the wire. The first has the highest bit of the flags.
#define PROPERTY(name, form)                                                                                           \
  { #name, form, offsetof(amqp_basic_properties_t, name) }
static const struct property {
  const char *name;
  enum form form;
  size_t offset;
} PROPERTIES[] = {
    PROPERTY(content_type, TEXT), PROPERTY(content_encoding, TEXT),
    PROPERTY(headers, TABLE),     PROPERTY(delivery_mode, OCTET),
    PROPERTY(priority, OCTET),    PROPERTY(correlation_id, TEXT),
    PROPERTY(reply_to, TEXT),     PROPERTY(expiration, TEXT),
    PROPERTY(message_id, TEXT),   PROPERTY(timestamp, TIME),
    PROPERTY(type, TEXT),         PROPERTY(user_id, TEXT),
    PROPERTY(app_id, TEXT),       PROPERTY(cluster_id, TEXT),
};
enum { COUNT = sizeof PROPERTIES / sizeof *PROPERTIES };

static amqp_flags_t flag_of(int index) {
  return 0x8000U >> index;
}

static struct mp_cursor cursor_at(lua_State *L, int index) {
  struct mp_cursor cursor = {0};
  cursor.at = (const unsigned char *)luaL_checklstring(L, index, &cursor.left);
  return cursor;
}

// Finds the bytes of each property, with the table's content unread, and gives the flags.
static amqp_flags_t split(struct mp_cursor *cursor, amqp_bytes_t parts[COUNT]) {
  amqp_flags_t flags = (amqp_flags_t)mp_take_number(cursor, 2);
  // The lowest bit announces more flags, which no property of a message needs.
  cursor->bad = cursor->bad || (flags & 1);
  for (int i = 0; i < COUNT; i++) {
    enum form form = PROPERTIES[i].form;
    if (!(flags & flag_of(i))) {
      parts[i] = (amqp_bytes_t){0};
    } else if (form == TEXT || form == TABLE) {
      parts[i] = mp_take_sized(cursor, form == TEXT ? 1 : 4);
    } else {
      parts[i] = mp_take(cursor, form == OCTET ? 1 : 8);
    }
  }
  return flags;
}

enum { HEADERS = 2, PRIORITY = 4, MESSAGE_ID = 8 };

// The text of a valid `traceparent` that is a table's only field, as it is in most messages of a traced system.
static const char *lone_traceparent(amqp_bytes_t table) {
  static const char start[] = "\x0BtraceparentS\0\0\0\x37";
  if (table.len != sizeof start - 1 + MP_TRACEPARENT_SIZE || memcmp(table.bytes, start, sizeof start - 1) != 0) {
    return NULL;
  }
  const char *text = (const char *)table.bytes + sizeof start - 1;
  return mp_is_traceparent(text, MP_TRACEPARENT_SIZE) ? text : NULL;
}

static int amqp_peek(lua_State *L) {
  struct mp_cursor cursor = cursor_at(L, 1);
  amqp_bytes_t parts[COUNT];
  amqp_flags_t flags = split(&cursor, parts);
  if (parts[MESSAGE_ID].bytes) {
    mp_push_bytes(L, parts[MESSAGE_ID]);
  } else {
    lua_pushnil(L);
  }
  bool urgent = parts[PRIORITY].len > 0 && *(const uint8_t *)parts[PRIORITY].bytes > 0;
  const char *traceparent = lone_traceparent(parts[HEADERS]);
  bool headers = parts[HEADERS].len > 0 && !traceparent;
  lua_pushboolean(L, cursor.bad || headers || urgent || (flags & AMQP_BASIC_CONTENT_ENCODING_FLAG));
  if (traceparent) {
    lua_pushlstring(L, traceparent, MP_TRACEPARENT_SIZE);
    lua_pushboolean(L, traceparent[MP_TRACEPARENT_SIZE - 1] == '0');
    return 4;
  }
  return 2;
}

// Room for what has been read from Lua. It is from the pool, since a Lua buffer could start a collection.
static amqp_bytes_t room_for(lua_State *L, struct mp_conversion *self) {
  if (self->size >= INT_MAX) {
    luaL_error(L, "the table is larger than 2 GiB");
  }
  amqp_bytes_t room = {.len = self->size, .bytes = amqp_pool_alloc(&self->pool, self->size)};
  if (!room.bytes) {
    mp_no_memory(L);
  }
  return room;
}

static int encode_properties(lua_State *L) {
  struct mp_conversion *self = lua_touserdata(L, 1);
  luaL_checkstack(L, COUNT + LUA_MINSTACK, NULL);
  for (int i = 0; i < COUNT; i++) {
    lua_getfield(L, 2, PROPERTIES[i].name);
  }
  amqp_basic_properties_t properties = {0};
  self->size = 2;
  for (int i = 0; i < COUNT; i++) {
    if (lua_isnil(L, 3 + i)) {
      continue;
    }
    void *field = (char *)&properties + PROPERTIES[i].offset;
    struct mp_path path = {.key = PROPERTIES[i].name};
    properties._flags |= flag_of(i);
    self->size += sizeof(uint64_t);
    lua_pushvalue(L, 3 + i);
    if (PROPERTIES[i].form == TEXT) {
      *(amqp_bytes_t *)field = mp_to_bytes(L, MP_SHORT_STRING, &path);
      self->size += ((amqp_bytes_t *)field)->len;
    } else if (PROPERTIES[i].form == TABLE) {
      *(amqp_table_t *)field = mp_to_table(L, self, &path);
    } else if (PROPERTIES[i].form == OCTET) {
      *(uint8_t *)field = (uint8_t)mp_to_integer(L, 0, UINT8_MAX, &path);
    } else {
      *(uint64_t *)field = (uint64_t)mp_to_integer(L, INT64_MIN, INT64_MAX, &path);
    }
    lua_pop(L, 1);
  }
  char small[512];
  amqp_bytes_t room = self->size <= sizeof small ? (amqp_bytes_t){sizeof small, small} : room_for(L, self);
  int size = amqp_encode_properties(AMQP_BASIC_CLASS, &properties, room);
  mp_check_codec(L, size);
  lua_pushlstring(L, room.bytes, (size_t)size);
  return 1;
}

static void check_cursor(lua_State *L, const struct mp_cursor *cursor, int max_depth, const char *what) {
  if (cursor->too_deep) {
    luaL_error(L, "%s are nested more than %d deep", what, max_depth);
  } else if (cursor->bad) {
    luaL_error(L, "%s are cut off or are not AMQP", what);
  }
}

static int decode_properties(lua_State *L) {
  struct mp_conversion *self = lua_touserdata(L, 1);
  struct mp_cursor cursor = cursor_at(L, 2);
  amqp_bytes_t bytes = {.len = cursor.left, .bytes = (void *)cursor.at};
  amqp_bytes_t parts[COUNT];
  amqp_flags_t flags = split(&cursor, parts);
  check_cursor(L, &cursor, self->max_depth, "the properties");
  if (flags & AMQP_BASIC_HEADERS_FLAG) {
    struct mp_cursor headers = {.at = (unsigned char *)parts[HEADERS].bytes - 4, .left = parts[HEADERS].len + 4};
    mp_take_table(&headers, self->max_depth);
    check_cursor(L, &headers, self->max_depth, "the headers");
  }
  void *properties;
  mp_check_codec(L, amqp_decode_properties(AMQP_BASIC_CLASS, &self->pool, bytes, &properties));
  lua_createtable(L, 0, __builtin_popcount(flags));
  for (int i = 0; i < COUNT; i++) {
    const void *field = (char *)properties + PROPERTIES[i].offset;
    if (!(flags & flag_of(i))) {
      continue;
    }
    if (PROPERTIES[i].form == TEXT) {
      mp_push_bytes(L, *(const amqp_bytes_t *)field);
    } else if (PROPERTIES[i].form == TABLE) {
      mp_push_table(L, self, field);
    } else if (PROPERTIES[i].form == OCTET) {
      lua_pushinteger(L, *(const uint8_t *)field);
    } else {
      lua_pushinteger(L, (lua_Integer) * (const uint64_t *)field);
    }
    lua_setfield(L, -2, PROPERTIES[i].name);
  }
  return 1;
}

static int encode_table(lua_State *L) {
  struct mp_conversion *self = lua_touserdata(L, 1);
  amqp_table_t table = mp_to_table(L, self, &(struct mp_path){.key = "fields"});
  amqp_bytes_t room = room_for(L, self);
  size_t size = 0;
  mp_check_codec(L, amqp_encode_table(room, &table, &size));
  lua_pushlstring(L, room.bytes, size);
  return 1;
}

static int decode_table(lua_State *L) {
  struct mp_conversion *self = lua_touserdata(L, 1);
  struct mp_cursor cursor = cursor_at(L, 2);
  amqp_bytes_t bytes = {.len = cursor.left, .bytes = (void *)cursor.at};
  mp_take_table(&cursor, self->max_depth);
  cursor.bad = cursor.bad || cursor.left > 0;
  check_cursor(L, &cursor, self->max_depth, "the fields");
  amqp_table_t table;
  size_t offset = 0;
  mp_check_codec(L, amqp_decode_table(bytes, &self->pool, &table, &offset));
  mp_push_table(L, self, &table);
  return 1;
}

static int convert(lua_State *L, lua_CFunction body, int type, int max_depth, bool exact) {
  luaL_checktype(L, 1, type);
  struct mp_conversion self;
  mp_conversion_open(&self, max_depth);
  self.exact = exact;
  int status = mp_try(L, body, &self, 1);
  mp_conversion_close(&self);
  return mp_outcome(L, status);
}

static int native_encode_properties(lua_State *L) {
  return convert(L, encode_properties, LUA_TTABLE, mp_depth_argument(L, 2), false);
}

static int native_decode_properties(lua_State *L) {
  return convert(L, decode_properties, LUA_TSTRING, mp_depth_argument(L, 3), lua_toboolean(L, 2));
}

static int native_encode_table(lua_State *L) {
  return convert(L, encode_table, LUA_TTABLE, MP_MAX_DEPTH, false);
}

static int native_decode_table(lua_State *L) {
  return convert(L, decode_table, LUA_TSTRING, MP_MAX_DEPTH, false);
}

void mp_add_amqp_codec(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"encode_properties", native_encode_properties},
      {"decode_properties", native_decode_properties},
      {"encode_table", native_encode_table},
      {"decode_table", native_decode_table},
      {"peek", amqp_peek},
      {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
  mp_add_typed(L);
}

// `host.redis`: commands out and replies in, in RESP2. hiredis serves as a parser only, since its connect blocks.
#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "bindings/shared/socket.h"
#include "bindings/shared/value.h"

#include <hiredis.h>
#include <string.h>

#define REDIS "moonpost.RedisSocket"
// hiredis moves all that it holds after each reply, so it is fed little at a time.
#define FEED_SIZE 16384
// The longest of "*1\r\n", "$1\r\n" with its closing "\r\n", and a number as text.
#define FRAMING 32

struct redis {
  struct mp_socket socket;
  redisReader *reader;
  redisReply *reply; // Kept until Lua has all of it.
  bool announced;
};

static struct redis *check_redis(lua_State *L) {
  return mp_self(L, REDIS);
}

static int redis_connect(lua_State *L) {
  lua_settop(L, 2);
  struct redis *self = mp_object(L, REDIS, sizeof *self, 0);
  self->reader = redisReaderCreate();
  if (!self->reader) {
    mp_no_memory(L);
  }
  mp_connect(L, &self->socket);
  return 1;
}

static char *put_line(char *at, const char *text, size_t size) {
  at = mempcpy(at, text, size);
  *at++ = '\r';
  *at++ = '\n';
  return at;
}

static char *put_count(char *at, char mark, size_t count) {
  char text[FRAMING];
  char *digits = mp_spell_integer((lua_Integer)count, text + sizeof text);
  *at = mark;
  return put_line(at + 1, digits, (size_t)(text + sizeof text - digits));
}

// The word on top of the stack. A whole float goes as an integer, which is what Redis would want of it.
static const char *word_of(lua_State *L, lua_Integer index, char text[MP_NUMBER_SIZE], size_t *size) {
  if (lua_type(L, -1) == LUA_TSTRING) {
    return lua_tolstring(L, -1, size);
  }
  if (lua_type(L, -1) != LUA_TNUMBER) {
    luaL_error(L, "word %I of the command must be a string or a number, not a %s", index, luaL_typename(L, -1));
  }
  int whole;
  lua_Integer integer = lua_tointegerx(L, -1, &whole);
  const char *word =
      whole ? mp_spell_integer(integer, text + MP_NUMBER_SIZE) : mp_spell_float(lua_tonumber(L, -1), text);
  *size = whole ? (size_t)(text + MP_NUMBER_SIZE - word) : strlen(word);
  return word;
}

// The words go straight into the output, where they count only once the command is whole.
// Returns its size, or nothing if it is larger than the optional limit and was therefore not sent.
static int redis_send(lua_State *L) {
  struct mp_socket *socket = &check_redis(L)->socket;
  luaL_checktype(L, 2, LUA_TTABLE);
  size_t most = (size_t)luaL_optinteger(L, 3, LUA_MAXINTEGER);
  size_t count = lua_rawlen(L, 2);
  luaL_argcheck(L, count > 0, 2, "is empty");
  char *start = mp_room(L, socket, FRAMING);
  size_t total = (size_t)(put_count(start, '*', count) - start);
  for (lua_Integer index = 1; index <= (lua_Integer)count; index++) {
    char text[MP_NUMBER_SIZE];
    size_t size;
    lua_rawgeti(L, 2, index);
    const char *word = word_of(L, index, text, &size);
    if (total + size > most) {
      return 0;
    }
    start = mp_room(L, socket, total + FRAMING + size);
    total = (size_t)(put_line(put_count(start + total, '$', size), word, size) - start);
    lua_pop(L, 1);
  }
  mp_socket_commit(socket, total);
  lua_pushinteger(L, (lua_Integer)total);
  return 1;
}

static void push_reply(lua_State *L, const redisReply *reply) {
  if (reply->type == REDIS_REPLY_INTEGER) {
    lua_pushinteger(L, reply->integer);
  } else if (reply->type == REDIS_REPLY_STRING || reply->type == REDIS_REPLY_STATUS) {
    lua_pushlstring(L, reply->str, reply->len);
  } else if (reply->type == REDIS_REPLY_ERROR) {
    lua_createtable(L, 0, 1);
    lua_pushlstring(L, reply->str, reply->len);
    lua_setfield(L, -2, "err");
  } else if (reply->type == REDIS_REPLY_ARRAY) {
    luaL_checkstack(L, 4, NULL);
    lua_createtable(L, (int)reply->elements, 0);
    for (size_t i = 0; i < reply->elements; i++) {
      push_reply(L, reply->element[i]);
      lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
  } else {
    lua_pushboolean(L, false);
  }
}

static void drop_reader(struct redis *self) {
  if (self->reader) {
    redisReaderFree(self->reader);
    self->reader = NULL;
  }
}

static void read_reply(struct redis *self) {
  struct mp_buffer *input = &self->socket.input;
  void *reply = NULL;
  while (redisReaderGetReply(self->reader, &reply) == REDIS_OK && !reply && mp_buffer_size(input) > 0) {
    size_t size = mp_buffer_size(input) < FEED_SIZE ? mp_buffer_size(input) : FEED_SIZE;
    redisReaderFeed(self->reader, mp_buffer_bytes(input), size);
    mp_socket_consume(&self->socket, size);
  }
  self->reply = reply;
  if (self->reader->err) {
    mp_socket_abort(&self->socket, "cannot read the reply: %s (is this Redis, and does it want TLS?)",
                    self->reader->errstr);
    drop_reader(self);
  }
}

static int redis_next(lua_State *L) {
  struct redis *self = check_redis(L);
  if (self->socket.opened && !self->announced) {
    lua_pushliteral(L, "open");
    self->announced = true;
    return 1;
  }
  if (self->reader && !self->reply) {
    read_reply(self);
  }
  if (!self->reply) {
    return mp_push_end(L, &self->socket);
  }
  if (self->reply->type == REDIS_REPLY_ERROR) {
    lua_pushliteral(L, "error");
    lua_pushlstring(L, self->reply->str, self->reply->len);
  } else {
    lua_pushliteral(L, "reply");
    push_reply(L, self->reply);
  }
  freeReplyObject(self->reply);
  self->reply = NULL;
  return 2;
}

static int redis_traffic(lua_State *L) {
  return mp_push_traffic(L, &check_redis(L)->socket);
}

static int redis_close(lua_State *L) {
  struct redis *self = check_redis(L);
  mp_socket_close(&self->socket);
  drop_reader(self);
  freeReplyObject(self->reply);
  self->reply = NULL;
  self->announced = true;
  return 0;
}

int mp_open_redis(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"send", redis_send}, {"next", redis_next}, {"traffic", redis_traffic}, {"close", redis_close}, {NULL, NULL},
  };
  static const luaL_Reg functions[] = {{"connect", redis_connect}, {NULL, NULL}};
  mp_class(L, REDIS, methods);
  luaL_newlib(L, functions);
  return 1;
}

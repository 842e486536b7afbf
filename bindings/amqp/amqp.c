// `host.amqp`: a connection's frames, written and read. The handshake and the channels are Lua's.
#include "bindings/amqp/frames.h"
#include "bindings/amqp/methods.h"
#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "bindings/shared/socket.h"

#include <string.h>

#define AMQP "moonpost.AmqpSocket"
#define PROTOCOL_HEADER "AMQP\0\0\x09\x01"
#define METHOD_NUMBER 4
// More than the fields of any method take, apart from tables and long strings.
#define FIELDS_SIZE 1024

_Static_assert(MP_MAX_FRAME + MP_FRAME_OVERHEAD <= MP_MAX_INPUT, "a frame must fit in the input");

struct amqp {
  struct mp_socket socket;
  struct mp_frames frames;
  size_t frame_size;
};

static struct amqp *check_amqp(lua_State *L) {
  return mp_self(L, AMQP);
}

static uint16_t check_channel(lua_State *L) {
  lua_Integer channel = luaL_checkinteger(L, 2);
  luaL_argcheck(L, channel >= 0 && channel <= UINT16_MAX, 2, "is not a channel");
  return (uint16_t)channel;
}

static amqp_bytes_t check_bytes(lua_State *L, int index) {
  amqp_bytes_t bytes;
  bytes.bytes = (void *)luaL_checklstring(L, index, &bytes.len);
  return bytes;
}

static char *put_number(char *at, uint64_t number, int width) {
  for (int i = 0; i < width; i++) {
    at[i] = (char)(number >> 8 * (width - 1 - i));
  }
  return at + width;
}

// Wraps the payload that lies between `frame + MP_FRAME_HEAD` and `end`, and gives the end of the frame.
static char *seal(char *frame, int type, uint16_t channel, char *end) {
  put_number(put_number(put_number(frame, (uint64_t)type, 1), channel, 2), (uint64_t)(end - frame - MP_FRAME_HEAD), 4);
  return put_number(end, AMQP_FRAME_END, 1);
}

// Writes a method frame of at most `room` bytes, and gives its end; NULL if it is longer.
static char *put_method(char *frame, size_t room, uint16_t channel, amqp_method_number_t number, void *fields) {
  char *at = put_number(frame + MP_FRAME_HEAD, number, METHOD_NUMBER);
  int size = amqp_encode_method(number, fields, (amqp_bytes_t){room - MP_FRAME_OVERHEAD - METHOD_NUMBER, at});
  return size < 0 ? NULL : seal(frame, AMQP_FRAME_METHOD, channel, at + size);
}

static int amqp_connect(lua_State *L) {
  lua_settop(L, 2);
  struct amqp *self = mp_object(L, AMQP, sizeof *self, 0);
  self->frame_size = AMQP_FRAME_MIN_SIZE;
  mp_connect(L, &self->socket);
  size_t size = sizeof PROTOCOL_HEADER - 1;
  memcpy(mp_room(L, &self->socket, size), PROTOCOL_HEADER, size);
  mp_socket_commit(&self->socket, size);
  return 1;
}

struct sending {
  struct amqp *self;
  uint16_t channel;
  const struct mp_method *method;
  struct mp_conversion conversion;
};

static int send_method(lua_State *L) {
  struct sending *sending = lua_touserdata(L, 1);
  struct amqp *self = sending->self;
  amqp_method_number_t number = mp_method_number(sending->method);
  void *fields = mp_to_method(L, &sending->conversion, sending->method, 2);
  size_t room = FIELDS_SIZE + sending->conversion.size;
  room = room < self->frame_size ? room : self->frame_size;
  char *frame = mp_room(L, &self->socket, room);
  char *end = put_method(frame, room, sending->channel, number, fields);
  if (!end) {
    return luaL_error(L, "the method does not fit in a frame of %I bytes", (lua_Integer)self->frame_size);
  }
  mp_socket_commit(&self->socket, (size_t)(end - frame));
  if (number == AMQP_CONNECTION_TUNE_OK_METHOD) {
    size_t agreed = ((amqp_connection_tune_ok_t *)fields)->frame_max;
    self->frame_size = agreed == 0 ? MP_MAX_FRAME : agreed;
    self->frame_size = self->frame_size < AMQP_FRAME_MIN_SIZE ? AMQP_FRAME_MIN_SIZE : self->frame_size;
  }
  lua_pushboolean(L, true);
  return 1;
}

static int amqp_send(lua_State *L) {
  struct sending sending = {.self = check_amqp(L)};
  sending.channel = check_channel(L);
  sending.method = mp_method_named(luaL_checkstring(L, 3));
  luaL_argcheck(L, sending.method, 3, "is not a method that can be sent");
  lua_settop(L, 4);
  luaL_argexpected(L, lua_isnil(L, 4) || lua_istable(L, 4), 4, "table");
  mp_conversion_open(&sending.conversion, MP_DEFAULT_DEPTH);
  int status = mp_try(L, send_method, &sending, 4);
  mp_conversion_close(&sending.conversion);
  return mp_outcome(L, status);
}

static int amqp_publish(lua_State *L) {
  struct amqp *self = check_amqp(L);
  uint16_t channel = check_channel(L);
  amqp_basic_publish_t fields = {.exchange = check_bytes(L, 3), .routing_key = check_bytes(L, 4), .mandatory = true};
  amqp_bytes_t properties = check_bytes(L, 5);
  amqp_bytes_t body = check_bytes(L, 6);
  size_t largest = self->frame_size - MP_FRAME_OVERHEAD;
  if (fields.exchange.len > MP_SHORT_STRING || fields.routing_key.len > MP_SHORT_STRING) {
    return mp_fail(L, "the %s is longer than 255 bytes, which AMQP does not allow",
                   fields.exchange.len > MP_SHORT_STRING ? "exchange's name" : "routing key");
  }
  if (properties.len < 2) {
    return mp_fail(L, "the properties lack their flags");
  }
  if (MP_CONTENT_HEAD + properties.len > largest) {
    return mp_fail(L, "the headers and properties take %I bytes, and a frame holds %I (move data into the body)",
                   (lua_Integer)properties.len, (lua_Integer)(largest - MP_CONTENT_HEAD));
  }
  size_t framing = (body.len / largest + 2) * MP_FRAME_OVERHEAD + MP_CONTENT_HEAD;
  char *start = mp_room(L, &self->socket, FIELDS_SIZE + framing + properties.len + body.len);
  char *frame = put_method(start, FIELDS_SIZE, channel, AMQP_BASIC_PUBLISH_METHOD, &fields);
  if (!frame) {
    return mp_fail(L, "rabbitmq-c cannot encode basic.publish");
  }
  char *at = put_number(put_number(put_number(frame + MP_FRAME_HEAD, AMQP_BASIC_CLASS, 2), 0, 2), body.len, 8);
  frame = seal(frame, AMQP_FRAME_HEADER, channel, mempcpy(at, properties.bytes, properties.len));
  for (size_t sent = 0; sent < body.len; sent += largest) {
    size_t size = body.len - sent < largest ? body.len - sent : largest;
    frame = seal(frame, AMQP_FRAME_BODY, channel, mempcpy(frame + MP_FRAME_HEAD, (char *)body.bytes + sent, size));
  }
  mp_socket_commit(&self->socket, (size_t)(frame - start));
  lua_pushboolean(L, true);
  return 1;
}

static int amqp_ack(lua_State *L) {
  struct amqp *self = check_amqp(L);
  uint16_t channel = check_channel(L);
  amqp_basic_ack_t fields = {.delivery_tag = (uint64_t)luaL_checkinteger(L, 3), .multiple = lua_toboolean(L, 4)};
  char *frame = mp_room(L, &self->socket, FIELDS_SIZE);
  char *end = put_method(frame, FIELDS_SIZE, channel, AMQP_BASIC_ACK_METHOD, &fields);
  mp_socket_commit(&self->socket, end ? (size_t)(end - frame) : 0);
  return 0;
}

static int amqp_heartbeat(lua_State *L) {
  struct amqp *self = check_amqp(L);
  char *frame = mp_room(L, &self->socket, MP_FRAME_OVERHEAD);
  seal(frame, AMQP_FRAME_HEARTBEAT, 0, frame + MP_FRAME_HEAD);
  mp_socket_commit(&self->socket, MP_FRAME_OVERHEAD);
  return 0;
}

static int amqp_next(lua_State *L) {
  struct amqp *self = check_amqp(L);
  int count = mp_frames_next(L, &self->frames, &self->socket.input);
  mp_socket_consume(&self->socket, 0); // Reading may have paused.
  if (self->frames.error) {
    mp_socket_abort(&self->socket, "%s", self->frames.error);
    mp_frames_free(&self->frames);
  }
  return count > 0 ? count : mp_push_end(L, &self->socket);
}

static int amqp_traffic(lua_State *L) {
  return mp_push_traffic(L, &check_amqp(L)->socket);
}

static int amqp_close(lua_State *L) {
  struct amqp *self = check_amqp(L);
  mp_socket_close(&self->socket);
  mp_frames_free(&self->frames);
  return 0;
}

int mp_open_amqp(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"send", amqp_send}, {"publish", amqp_publish}, {"ack", amqp_ack},     {"heartbeat", amqp_heartbeat},
      {"next", amqp_next}, {"traffic", amqp_traffic}, {"close", amqp_close}, {NULL, NULL},
  };
  static const luaL_Reg functions[] = {{"connect", amqp_connect}, {NULL, NULL}};
  mp_class(L, AMQP, methods);
  luaL_newlib(L, functions);
  return 1;
}

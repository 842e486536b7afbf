// The table of methods, and their fields between Lua and rabbitmq-c's structs. Reserved fields stay zero.
#include "bindings/amqp/methods.h"

#include "bindings/shared/object.h"

#include <limits.h>
#include <stddef.h>
#include <string.h>

#define MAX_FIELDS 8
// More than any of rabbitmq-c's structs for a method.
#define STRUCT_SIZE 256

enum form { BIT, OCTET, SHORT, WORD, TAG, SHORT_TEXT, LONG_TEXT, TABLE };

struct field {
  const char *name;
  enum form form;
  unsigned short offset;
};

struct mp_method {
  const char *name;
  amqp_method_number_t number;
  struct field fields[MAX_FIELDS + 1];
};

// clang-format off
#define FORM_OF(member)                                                                                                \
  _Generic(member, amqp_boolean_t: BIT, uint8_t: OCTET, uint16_t: SHORT, uint32_t: WORD, uint64_t: TAG,                \
           amqp_bytes_t: SHORT_TEXT, amqp_table_t: TABLE)
#define FIELD(method, name) {#name, FORM_OF(((amqp_##method##_t *)0)->name), offsetof(amqp_##method##_t, name)}
#define LONG(method, name) {#name, LONG_TEXT, offsetof(amqp_##method##_t, name)}
#define METHOD(name, number, ...) {name, AMQP_##number##_METHOD, {__VA_ARGS__}}
// clang-format on

static const struct mp_method METHODS[] = {
    METHOD("connection.start", CONNECTION_START, FIELD(connection_start, version_major),
           FIELD(connection_start, version_minor), FIELD(connection_start, server_properties),
           LONG(connection_start, mechanisms), LONG(connection_start, locales)),
    METHOD("connection.start-ok", CONNECTION_START_OK, FIELD(connection_start_ok, client_properties),
           FIELD(connection_start_ok, mechanism), LONG(connection_start_ok, response),
           FIELD(connection_start_ok, locale)),
    METHOD("connection.secure", CONNECTION_SECURE, LONG(connection_secure, challenge)),
    METHOD("connection.secure-ok", CONNECTION_SECURE_OK, LONG(connection_secure_ok, response)),
    METHOD("connection.tune", CONNECTION_TUNE, FIELD(connection_tune, channel_max), FIELD(connection_tune, frame_max),
           FIELD(connection_tune, heartbeat)),
    METHOD("connection.tune-ok", CONNECTION_TUNE_OK, FIELD(connection_tune_ok, channel_max),
           FIELD(connection_tune_ok, frame_max), FIELD(connection_tune_ok, heartbeat)),
    METHOD("connection.open", CONNECTION_OPEN, FIELD(connection_open, virtual_host)),
    METHOD("connection.open-ok", CONNECTION_OPEN_OK, {0}),
    METHOD("connection.close", CONNECTION_CLOSE, FIELD(connection_close, reply_code),
           FIELD(connection_close, reply_text), FIELD(connection_close, class_id), FIELD(connection_close, method_id)),
    METHOD("connection.close-ok", CONNECTION_CLOSE_OK, {0}),
    METHOD("connection.blocked", CONNECTION_BLOCKED, FIELD(connection_blocked, reason)),
    METHOD("connection.unblocked", CONNECTION_UNBLOCKED, {0}),
    METHOD("channel.open", CHANNEL_OPEN, {0}),
    METHOD("channel.open-ok", CHANNEL_OPEN_OK, {0}),
    METHOD("channel.flow", CHANNEL_FLOW, FIELD(channel_flow, active)),
    METHOD("channel.flow-ok", CHANNEL_FLOW_OK, FIELD(channel_flow_ok, active)),
    METHOD("channel.close", CHANNEL_CLOSE, FIELD(channel_close, reply_code), FIELD(channel_close, reply_text),
           FIELD(channel_close, class_id), FIELD(channel_close, method_id)),
    METHOD("channel.close-ok", CHANNEL_CLOSE_OK, {0}),
    METHOD("exchange.declare", EXCHANGE_DECLARE, FIELD(exchange_declare, exchange), FIELD(exchange_declare, type),
           FIELD(exchange_declare, passive), FIELD(exchange_declare, durable), FIELD(exchange_declare, auto_delete),
           FIELD(exchange_declare, internal), FIELD(exchange_declare, nowait), FIELD(exchange_declare, arguments)),
    METHOD("exchange.declare-ok", EXCHANGE_DECLARE_OK, {0}),
    METHOD("exchange.delete", EXCHANGE_DELETE, FIELD(exchange_delete, exchange), FIELD(exchange_delete, if_unused),
           FIELD(exchange_delete, nowait)),
    METHOD("exchange.delete-ok", EXCHANGE_DELETE_OK, {0}),
    METHOD("exchange.bind", EXCHANGE_BIND, FIELD(exchange_bind, destination), FIELD(exchange_bind, source),
           FIELD(exchange_bind, routing_key), FIELD(exchange_bind, nowait), FIELD(exchange_bind, arguments)),
    METHOD("exchange.bind-ok", EXCHANGE_BIND_OK, {0}),
    METHOD("exchange.unbind", EXCHANGE_UNBIND, FIELD(exchange_unbind, destination), FIELD(exchange_unbind, source),
           FIELD(exchange_unbind, routing_key), FIELD(exchange_unbind, nowait), FIELD(exchange_unbind, arguments)),
    METHOD("exchange.unbind-ok", EXCHANGE_UNBIND_OK, {0}),
    METHOD("queue.declare", QUEUE_DECLARE, FIELD(queue_declare, queue), FIELD(queue_declare, passive),
           FIELD(queue_declare, durable), FIELD(queue_declare, exclusive), FIELD(queue_declare, auto_delete),
           FIELD(queue_declare, nowait), FIELD(queue_declare, arguments)),
    METHOD("queue.declare-ok", QUEUE_DECLARE_OK, FIELD(queue_declare_ok, queue), FIELD(queue_declare_ok, message_count),
           FIELD(queue_declare_ok, consumer_count)),
    METHOD("queue.bind", QUEUE_BIND, FIELD(queue_bind, queue), FIELD(queue_bind, exchange),
           FIELD(queue_bind, routing_key), FIELD(queue_bind, nowait), FIELD(queue_bind, arguments)),
    METHOD("queue.bind-ok", QUEUE_BIND_OK, {0}),
    METHOD("queue.purge", QUEUE_PURGE, FIELD(queue_purge, queue), FIELD(queue_purge, nowait)),
    METHOD("queue.purge-ok", QUEUE_PURGE_OK, FIELD(queue_purge_ok, message_count)),
    METHOD("queue.delete", QUEUE_DELETE, FIELD(queue_delete, queue), FIELD(queue_delete, if_unused),
           FIELD(queue_delete, if_empty), FIELD(queue_delete, nowait)),
    METHOD("queue.delete-ok", QUEUE_DELETE_OK, FIELD(queue_delete_ok, message_count)),
    METHOD("queue.unbind", QUEUE_UNBIND, FIELD(queue_unbind, queue), FIELD(queue_unbind, exchange),
           FIELD(queue_unbind, routing_key), FIELD(queue_unbind, arguments)),
    METHOD("queue.unbind-ok", QUEUE_UNBIND_OK, {0}),
    METHOD("basic.qos", BASIC_QOS, FIELD(basic_qos, prefetch_size), FIELD(basic_qos, prefetch_count),
           FIELD(basic_qos, global)),
    METHOD("basic.qos-ok", BASIC_QOS_OK, {0}),
    METHOD("basic.consume", BASIC_CONSUME, FIELD(basic_consume, queue), FIELD(basic_consume, consumer_tag),
           FIELD(basic_consume, no_local), FIELD(basic_consume, no_ack), FIELD(basic_consume, exclusive),
           FIELD(basic_consume, nowait), FIELD(basic_consume, arguments)),
    METHOD("basic.consume-ok", BASIC_CONSUME_OK, FIELD(basic_consume_ok, consumer_tag)),
    METHOD("basic.cancel", BASIC_CANCEL, FIELD(basic_cancel, consumer_tag), FIELD(basic_cancel, nowait)),
    METHOD("basic.cancel-ok", BASIC_CANCEL_OK, FIELD(basic_cancel_ok, consumer_tag)),
    METHOD("basic.get", BASIC_GET, FIELD(basic_get, queue), FIELD(basic_get, no_ack)),
    METHOD("basic.get-empty", BASIC_GET_EMPTY, {0}),
    METHOD("basic.ack", BASIC_ACK, FIELD(basic_ack, delivery_tag), FIELD(basic_ack, multiple)),
    METHOD("basic.reject", BASIC_REJECT, FIELD(basic_reject, delivery_tag), FIELD(basic_reject, requeue)),
    METHOD("basic.recover", BASIC_RECOVER, FIELD(basic_recover, requeue)),
    METHOD("basic.recover-ok", BASIC_RECOVER_OK, {0}),
    METHOD("basic.nack", BASIC_NACK, FIELD(basic_nack, delivery_tag), FIELD(basic_nack, multiple),
           FIELD(basic_nack, requeue)),
    METHOD("confirm.select", CONFIRM_SELECT, FIELD(confirm_select, nowait)),
    METHOD("confirm.select-ok", CONFIRM_SELECT_OK, {0}),
};
enum { COUNT = sizeof METHODS / sizeof *METHODS };

const struct mp_method *mp_method_named(const char *name) {
  for (int i = 0; i < COUNT; i++) {
    if (strcmp(METHODS[i].name, name) == 0) {
      return &METHODS[i];
    }
  }
  return NULL;
}

const struct mp_method *mp_method_numbered(amqp_method_number_t number) {
  for (int i = 0; i < COUNT; i++) {
    if (METHODS[i].number == number) {
      return &METHODS[i];
    }
  }
  return NULL;
}

amqp_method_number_t mp_method_number(const struct mp_method *method) {
  return method->number;
}

bool mp_method_has_table(const struct mp_method *method) {
  const struct field *field = method->fields;
  while (field->name && field->form != TABLE) {
    field++;
  }
  return field->name != NULL;
}

static void to_field(lua_State *L, struct mp_conversion *conversion, const struct field *field, void *place) {
  const struct mp_path path = {.key = field->name};
  switch (field->form) {
  case BIT:
    *(amqp_boolean_t *)place = lua_toboolean(L, -1);
    break;
  case OCTET:
    *(uint8_t *)place = (uint8_t)mp_to_integer(L, 0, UINT8_MAX, &path);
    break;
  case SHORT:
    *(uint16_t *)place = (uint16_t)mp_to_integer(L, 0, UINT16_MAX, &path);
    break;
  case WORD:
    *(uint32_t *)place = (uint32_t)mp_to_integer(L, 0, UINT32_MAX, &path);
    break;
  case TAG:
    *(uint64_t *)place = (uint64_t)mp_to_integer(L, 0, INT64_MAX, &path);
    break;
  case SHORT_TEXT:
  case LONG_TEXT:
    *(amqp_bytes_t *)place = mp_to_bytes(L, field->form == SHORT_TEXT ? MP_SHORT_STRING : INT_MAX, &path);
    conversion->size += ((amqp_bytes_t *)place)->len;
    break;
  case TABLE:
    *(amqp_table_t *)place = mp_to_table(L, conversion, &path);
    break;
  }
}

void *mp_to_method(lua_State *L, struct mp_conversion *conversion, const struct mp_method *method, int index) {
  char *decoded = amqp_pool_alloc(&conversion->pool, STRUCT_SIZE);
  if (!decoded) {
    mp_no_memory(L);
  }
  memset(decoded, 0, STRUCT_SIZE);
  // The values stay on the stack, which keeps their strings alive.
  for (const struct field *field = method->fields; field->name && !lua_isnil(L, index); field++) {
    if (lua_getfield(L, index, field->name) != LUA_TNIL) {
      to_field(L, conversion, field, decoded + field->offset);
    }
  }
  return decoded;
}

static void push_field(lua_State *L, const struct mp_conversion *conversion, enum form form, const void *place) {
  switch (form) {
  case BIT:
    lua_pushboolean(L, *(const amqp_boolean_t *)place);
    break;
  case OCTET:
    lua_pushinteger(L, *(const uint8_t *)place);
    break;
  case SHORT:
    lua_pushinteger(L, *(const uint16_t *)place);
    break;
  case WORD:
    lua_pushinteger(L, *(const uint32_t *)place);
    break;
  case TAG:
    lua_pushinteger(L, *(const int64_t *)place);
    break;
  case SHORT_TEXT:
  case LONG_TEXT:
    mp_push_bytes(L, *(const amqp_bytes_t *)place);
    break;
  case TABLE:
    mp_push_table(L, conversion, place);
    break;
  }
}

void mp_push_method(lua_State *L, const struct mp_conversion *conversion, const struct mp_method *method,
                    const void *decoded) {
  lua_pushstring(L, method->name);
  lua_newtable(L);
  for (const struct field *field = method->fields; field->name; field++) {
    push_field(L, conversion, field->form, (const char *)decoded + field->offset);
    lua_setfield(L, -2, field->name);
  }
}

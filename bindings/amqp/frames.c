// Splits frames, and joins a method, a header and body frames into one message.
#include "bindings/amqp/frames.h"

#include "bindings/amqp/methods.h"
#include "bindings/shared/object.h"

#include <stdlib.h>

#define MAX_ARRIVING 256
#define MAX_BODY ((uint64_t)1 << 30)
#define KEPT_CAPACITY ((size_t)64 << 10)

enum stage { SPARE, WANTS_HEADER, WANTS_BODY };

struct mp_message {
  struct mp_message *next;
  enum stage stage;
  uint16_t channel;
  amqp_method_number_t method;
  size_t method_size, properties_size, body_size;
  struct mp_buffer bytes; // The method's fields, the properties and the body, end to end.
};

struct frame {
  uint64_t type;
  uint16_t channel;
  struct mp_cursor payload;
};

static int broken(struct mp_frames *self, const char *error) {
  self->error = error;
  return 0;
}

// The size of the frame at the start of the input, or 0 if it is not whole yet.
static size_t split(struct mp_frames *self, const struct mp_buffer *input, struct frame *frame) {
  if (mp_buffer_size(input) < MP_FRAME_HEAD) {
    return 0;
  }
  struct mp_cursor cursor = {.at = (unsigned char *)mp_buffer_bytes(input), .left = mp_buffer_size(input)};
  frame->type = mp_take_number(&cursor, 1);
  frame->channel = (uint16_t)mp_take_number(&cursor, 2);
  size_t size = mp_take_number(&cursor, 4);
  if ((frame->type < AMQP_FRAME_METHOD || frame->type > AMQP_FRAME_BODY) && frame->type != AMQP_FRAME_HEARTBEAT) {
    return broken(self, "the server does not speak AMQP 0-9-1 (check the port, and whether it wants TLS)");
  }
  if (size > MP_MAX_FRAME) {
    return broken(self, "the broker sent a frame of more than 1 MiB");
  }
  if (cursor.left <= size) {
    return 0;
  }
  if (cursor.at[size] != AMQP_FRAME_END) {
    return broken(self, "the broker sent a frame without its end byte");
  }
  frame->payload = (struct mp_cursor){.at = cursor.at, .left = size};
  return size + MP_FRAME_OVERHEAD;
}

static struct mp_message *arriving_on(const struct mp_frames *self, uint16_t channel) {
  struct mp_message *message = self->messages;
  while (message && (message->stage == SPARE || message->channel != channel)) {
    message = message->next;
  }
  return message;
}

static struct mp_message *spare_message(lua_State *L, struct mp_frames *self) {
  int count = 0;
  for (struct mp_message *message = self->messages; message; message = message->next, count++) {
    if (message->stage == SPARE) {
      return message;
    }
  }
  if (count == MAX_ARRIVING) {
    return NULL;
  }
  struct mp_message *message = calloc(1, sizeof *message);
  if (!message) {
    mp_no_memory(L);
  }
  message->next = self->messages;
  return self->messages = message;
}

// The result points into the bytes and the pool, and is good until the next call.
static void *decode(lua_State *L, struct mp_frames *self, amqp_method_number_t method, amqp_bytes_t bytes) {
  if (self->conversion.pool.pagesize == 0) {
    mp_conversion_open(&self->conversion, MP_DEFAULT_DEPTH);
  }
  recycle_amqp_pool(&self->conversion.pool);
  void *decoded = NULL;
  int status = amqp_decode_method(method, &self->conversion.pool, bytes, &decoded);
  if (status == AMQP_STATUS_NO_MEMORY) {
    mp_no_memory(L);
  }
  if (status != AMQP_STATUS_OK) {
    broken(self, "the broker sent a malformed method");
    return NULL;
  }
  return decoded;
}

static void push_head(lua_State *L, const char *event, uint16_t channel) {
  lua_pushstring(L, event);
  lua_pushinteger(L, channel);
}

static void push_tag(lua_State *L, uint64_t tag, amqp_boolean_t flag) {
  lua_pushinteger(L, (lua_Integer)tag);
  lua_pushboolean(L, flag);
}

static void push_content(lua_State *L, const struct mp_message *message, amqp_bytes_t exchange, amqp_bytes_t key) {
  const char *properties = message->bytes.data + message->method_size;
  mp_push_bytes(L, exchange);
  mp_push_bytes(L, key);
  lua_pushlstring(L, properties, message->properties_size);
  lua_pushlstring(L, properties + message->properties_size, message->body_size);
}

static int push_message(lua_State *L, struct mp_frames *self, struct mp_message *message) {
  int top = lua_gettop(L);
  void *decoded = decode(L, self, message->method, (amqp_bytes_t){message->method_size, message->bytes.data});
  if (!decoded) {
    return 0;
  }
  if (message->method == AMQP_BASIC_DELIVER_METHOD) {
    const amqp_basic_deliver_t *deliver = decoded;
    push_head(L, "deliver", message->channel);
    push_tag(L, deliver->delivery_tag, deliver->redelivered);
    push_content(L, message, deliver->exchange, deliver->routing_key);
    mp_push_bytes(L, deliver->consumer_tag);
  } else if (message->method == AMQP_BASIC_GET_OK_METHOD) {
    const amqp_basic_get_ok_t *get = decoded;
    push_head(L, "get", message->channel);
    push_tag(L, get->delivery_tag, get->redelivered);
    push_content(L, message, get->exchange, get->routing_key);
  } else {
    const amqp_basic_return_t *returned = decoded;
    push_head(L, "return", message->channel);
    mp_push_bytes(L, returned->reply_text);
    push_content(L, message, returned->exchange, returned->routing_key);
  }
  message->stage = SPARE;
  if (message->bytes.capacity > KEPT_CAPACITY) {
    mp_buffer_free(&message->bytes);
  }
  return lua_gettop(L) - top;
}

// Puts the rest of a payload at `offset`.
static void keep(lua_State *L, struct mp_message *message, size_t offset, const struct mp_cursor *payload) {
  message->bytes.end = offset;
  if (!mp_buffer_append(&message->bytes, payload->at, payload->left)) {
    mp_no_memory(L);
  }
}

static int on_plain_method(lua_State *L, struct mp_frames *self, struct frame *frame, amqp_method_number_t number) {
  amqp_bytes_t fields = {.len = frame->payload.left, .bytes = (void *)frame->payload.at};
  if (number == AMQP_BASIC_ACK_METHOD || number == AMQP_BASIC_NACK_METHOD) {
    const amqp_basic_ack_t *ack = decode(L, self, AMQP_BASIC_ACK_METHOD, fields); // A nack begins like an ack.
    if (!ack) {
      return 0;
    }
    push_head(L, "confirm", frame->channel);
    push_tag(L, ack->delivery_tag, ack->multiple);
    lua_pushboolean(L, number == AMQP_BASIC_ACK_METHOD);
    return 5;
  }
  // Of the methods that hold a table, a broker sends only this one.
  const struct mp_method *method = mp_method_numbered(number);
  if (number == AMQP_CONNECTION_START_METHOD) {
    mp_take(&frame->payload, 2);
    mp_take_table(&frame->payload, MP_DEFAULT_DEPTH);
  } else if (!method || mp_method_has_table(method)) {
    return broken(self, "the broker sent a method that is not for a client");
  }
  const void *decoded = frame->payload.bad ? NULL : decode(L, self, number, fields);
  if (!decoded) {
    return broken(self, "the broker sent a malformed method");
  }
  push_head(L, "method", frame->channel);
  mp_push_method(L, &self->conversion, method, decoded);
  return 4;
}

static int on_method(lua_State *L, struct mp_frames *self, struct frame *frame) {
  amqp_method_number_t number = (amqp_method_number_t)mp_take_number(&frame->payload, 4);
  if (number != AMQP_BASIC_DELIVER_METHOD && number != AMQP_BASIC_GET_OK_METHOD && number != AMQP_BASIC_RETURN_METHOD) {
    return on_plain_method(L, self, frame, number);
  }
  struct mp_message *message = spare_message(L, self);
  if (!message) {
    return broken(self, "the broker began too many messages at once");
  }
  keep(L, message, 0, &frame->payload);
  message->stage = WANTS_HEADER;
  message->channel = frame->channel;
  message->method = number;
  message->method_size = frame->payload.left;
  return 0;
}

static int on_header(lua_State *L, struct mp_frames *self, struct frame *frame, struct mp_message *message) {
  mp_take(&frame->payload, 4);
  uint64_t body_size = mp_take_number(&frame->payload, 8);
  if (frame->payload.bad || body_size > MAX_BODY) {
    return broken(self, "the broker sent a malformed content header");
  }
  keep(L, message, message->method_size, &frame->payload);
  message->properties_size = frame->payload.left;
  message->body_size = body_size;
  message->stage = WANTS_BODY;
  return 0;
}

static size_t missing(const struct mp_message *message) {
  return message->method_size + message->properties_size + message->body_size - message->bytes.end;
}

static int on_frame(lua_State *L, struct mp_frames *self, struct frame *frame) {
  struct mp_message *message = arriving_on(self, frame->channel);
  enum stage stage = message ? message->stage : SPARE;
  if (frame->type == AMQP_FRAME_METHOD && stage == SPARE) {
    return on_method(L, self, frame);
  }
  if (frame->type == AMQP_FRAME_HEADER && stage == WANTS_HEADER) {
    return on_header(L, self, frame, message);
  }
  if (frame->type == AMQP_FRAME_BODY && stage == WANTS_BODY && frame->payload.left <= missing(message)) {
    keep(L, message, message->bytes.end, &frame->payload);
    return 0;
  }
  return frame->type == AMQP_FRAME_HEARTBEAT ? 0 : broken(self, "the broker sent a frame out of turn");
}

int mp_frames_next(lua_State *L, struct mp_frames *self, struct mp_buffer *input) {
  int count = 0;
  while (count == 0 && !self->error) {
    for (struct mp_message *message = self->messages; message; message = message->next) {
      if (message->stage == WANTS_BODY && missing(message) == 0) {
        return push_message(L, self, message);
      }
    }
    struct frame frame;
    size_t size = split(self, input, &frame);
    if (size == 0) {
      break;
    }
    count = on_frame(L, self, &frame);
    mp_buffer_consume(input, size);
  }
  return count;
}

void mp_frames_free(struct mp_frames *self) {
  while (self->messages) {
    struct mp_message *message = self->messages;
    self->messages = message->next;
    mp_buffer_free(&message->bytes);
    free(message);
  }
  mp_conversion_close(&self->conversion);
  *self = (struct mp_frames){0};
}

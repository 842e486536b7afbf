// Walks AMQP bytes without decoding them, to vet a table before rabbitmq-c sees it.
#include "bindings/amqp/codec.h"

static void take_container(struct mp_cursor *cursor, bool has_keys, int room);

static void take_value(struct mp_cursor *cursor, int room) {
  static const unsigned char widths[256] = {
      ['t'] = 1, ['b'] = 1, ['B'] = 1, ['s'] = 2, ['u'] = 2, ['I'] = 4, ['i'] = 4,
      ['f'] = 4, ['D'] = 5, ['l'] = 8, ['L'] = 8, ['d'] = 8, ['T'] = 8,
  };
  uint64_t kind = mp_take_number(cursor, 1);
  if (widths[kind]) {
    mp_take(cursor, widths[kind]);
  } else if (kind == 'S' || kind == 'x') {
    mp_take_sized(cursor, 4);
  } else if (kind == 'A' || kind == 'F') {
    take_container(cursor, kind == 'F', room);
  } else if (kind != 'V') {
    cursor->bad = true;
  }
}

static void take_container(struct mp_cursor *cursor, bool has_keys, int room) {
  amqp_bytes_t content = mp_take_sized(cursor, 4);
  if (cursor->bad) {
    return;
  }
  struct mp_cursor inner = {.at = content.bytes, .left = content.len, .bad = room == 0, .too_deep = room == 0};
  while (inner.left > 0 && !inner.bad) {
    if (has_keys) {
      mp_take_sized(&inner, 1);
    }
    take_value(&inner, room - 1);
  }
  cursor->bad = inner.bad;
  cursor->too_deep = inner.too_deep;
}

void mp_take_table(struct mp_cursor *cursor, int max_depth) {
  take_container(cursor, true, max_depth);
}

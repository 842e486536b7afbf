// Finds where a text stops being plain ASCII, or UTF-8. Most text is ASCII, so both go eight bytes at a time.
#include "bindings/json/json.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EACH_BYTE(value) (UINT64_MAX / 255 * (value))

static uint64_t word_at(const char *text) {
  uint64_t word;
  memcpy(&word, text, sizeof word);
  return word;
}

// The NUL after every text ends a character that is cut off.
size_t mp_character_size(const char *text) {
  const unsigned char *at = (const unsigned char *)text;
  size_t size = 2 + (at[0] >= 0xE0) + (at[0] >= 0xF0);
  unsigned long code = at[0] & (0x7FU >> size);
  for (size_t i = 1; i < size; i++) {
    if ((at[i] & 0xC0) != 0x80) {
      return 0;
    }
    code = code << 6 | (at[i] & 0x3FU);
  }
  static const unsigned long lowest[] = {0, 0, 0x80, 0x800, 0x10000};
  bool valid = at[0] >= 0xC2 && at[0] <= 0xF4 && code >= lowest[size] && code <= 0x10FFFF;
  return valid && (code < 0xD800 || code > 0xDFFF) ? size : 0;
}

size_t mp_utf8_span(const char *text, size_t size, bool *beyond_ascii) {
  size_t at = 0;
  for (size_t step = 1; at < size && step > 0; at += step) {
    if (size - at >= sizeof(uint64_t) && !(word_at(text + at) & EACH_BYTE(0x80))) {
      step = sizeof(uint64_t);
    } else if ((unsigned char)text[at] < 0x80) {
      step = 1;
    } else {
      step = mp_character_size(text + at);
      *beyond_ascii = true;
    }
  }
  return at;
}

static bool is_plain(unsigned char c) {
  return c >= ' ' && c < 0x80 && c != '"' && c != '\\';
}

// A byte that a subtraction takes below zero gets its high bit set.
static bool are_plain(uint64_t word) {
  uint64_t controls = word - EACH_BYTE(' ');
  uint64_t quotes = (word ^ EACH_BYTE('"')) - EACH_BYTE(1);
  uint64_t backslashes = (word ^ EACH_BYTE('\\')) - EACH_BYTE(1);
  return !((word | controls | quotes | backslashes) & EACH_BYTE(0x80));
}

size_t mp_plain_span(const char *text, size_t size) {
  size_t at = 0;
  while (size - at >= sizeof(uint64_t) && are_plain(word_at(text + at))) {
    at += sizeof(uint64_t);
  }
  while (at < size && is_plain((unsigned char)text[at])) {
    at++;
  }
  return at;
}

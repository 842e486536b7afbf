// Refuses the tokens that json-c would let through or change. The grammar is left to json-c.
//
// Its strict mode is no help: that still takes NaN, "1." and overlong UTF-8, saturates long integers and cuts a key
// at a NUL, and in 0.18 it refuses all text outside ASCII.
#include "bindings/json/json.h"

#include <stdint.h>
#include <string.h>

// json-c spends about 800 bytes on an object, outside the Lua memory limit.
#define MAX_OBJECTS 500000

typedef const unsigned char *cursor;

static bool is_digit(unsigned char c) {
  return c >= '0' && c <= '9';
}

static bool is_space(unsigned char c) {
  return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static cursor skip_space(cursor at) {
  while (is_space(*at)) {
    at++;
  }
  return at;
}

// The length of the character of two or more bytes at `at`, or 0. The NUL after every text ends a cut-off one.
static int character_length(cursor at) {
  int length = 2 + (at[0] >= 0xE0) + (at[0] >= 0xF0);
  unsigned long code = at[0] & (0x7FU >> length);
  for (int i = 1; i < length; i++) {
    if ((at[i] & 0xC0) != 0x80) {
      return 0;
    }
    code = code << 6 | (at[i] & 0x3FU);
  }
  static const unsigned long lowest[] = {0, 0, 0x80, 0x800, 0x10000};
  bool valid = at[0] >= 0xC2 && at[0] <= 0xF4 && code >= lowest[length] && code <= 0x10FFFF;
  return valid && (code < 0xD800 || code > 0xDFFF) ? length : 0;
}

// Goes eight bytes at a time over ASCII that has no quote, backslash or control character, and stops short of `end`.
static cursor skip_plain(cursor at, cursor end) {
  const uint64_t ones = UINT64_MAX / 255;
  for (uint64_t word; end - at > (long)sizeof word; at += sizeof word) {
    memcpy(&word, at, sizeof word);
    // A byte that a subtraction takes below zero gets its high bit set.
    if ((word | (word - ' ' * ones) | ((word ^ '"' * ones) - ones) | ((word ^ '\\' * ones) - ones)) & 0x80 * ones) {
      break;
    }
  }
  return at;
}

bool mp_is_utf8(const char *text, size_t size) {
  cursor end = (cursor)text + size;
  for (cursor at = skip_plain((cursor)text, end); at < end;) {
    int length = *at < 0x80 ? 1 : character_length(at);
    if (length == 0) {
      return false;
    }
    at += length;
  }
  return true;
}

static const char *check_string(cursor *position, cursor end) {
  bool has_nul = false;
  cursor at = skip_plain(*position + 1, end);
  while (*at != '"') {
    int length = 1;
    if (*at == '\\') {
      has_nul = has_nul || strncmp((const char *)at, "\\u0000", 6) == 0;
      length += at[1] == '"' || at[1] == '\\';
    } else if (*at < ' ' || (*at >= 0x80 && (length = character_length(at)) == 0)) {
      *position = at;
      return *at < ' ' ? "a string holds a raw control character or has no end" : "the text is not UTF-8";
    }
    at += length;
  }
  at = skip_space(at + 1);
  if (has_nul && *at == ':') {
    return "a key holds a NUL";
  }
  *position = at;
  return NULL;
}

static bool skip_digits(cursor *at) {
  cursor first = *at;
  while (is_digit(**at)) {
    ++*at;
  }
  return *at > first;
}

static const char *check_number(cursor *position) {
  bool negative = **position == '-';
  cursor digits = *position + negative;
  cursor at = digits;
  bool valid = skip_digits(&at) && (*digits != '0' || at == digits + 1);
  cursor integer_end = at;
  if (*at == '.') {
    at++;
    valid = skip_digits(&at) && valid;
  }
  if (*at == 'e' || *at == 'E') {
    at += 1 + (at[1] == '+' || at[1] == '-');
    valid = skip_digits(&at) && valid;
  }
  if (!valid || *at == '-') {
    return "a number is malformed";
  }
  const char *largest = negative ? "9223372036854775808" : "9223372036854775807";
  if (at == integer_end && (at - digits > 19 || (at - digits == 19 && memcmp(digits, largest, 19) > 0))) {
    return "an integer does not fit in 64 bits (send it as a string)";
  }
  *position = at;
  return NULL;
}

static const char *check_word(cursor *at) {
  static const char *const words[] = {"true", "false", "null"};
  for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
    if (strncmp((const char *)*at, words[i], strlen(words[i])) == 0) {
      *at += strlen(words[i]);
      return NULL;
    }
  }
  return "unexpected character";
}

const char *mp_json_check(const char *text, size_t size, int max_depth, size_t *offset) {
  const char *reason = NULL;
  long depth = 0;
  long objects = 0;
  cursor at = (cursor)text;
  for (cursor end = at + size; at < end && !reason;) {
    if (*at == '"') {
      reason = check_string(&at, end);
    } else if (*at == ',') {
      at = skip_space(at + 1);
      reason = *at == '}' || *at == ']' ? "a comma has no value after it" : NULL;
    } else if (*at == ':' || is_space(*at)) {
      at++;
    } else if (*at == '-' || is_digit(*at)) {
      reason = check_number(&at);
    } else if (*at == '}' || *at == ']') {
      depth--;
      at++;
    } else if (*at != '{' && *at != '[') {
      reason = check_word(&at);
    } else {
      objects += *at == '{';
      reason = objects > MAX_OBJECTS ? "more than 500,000 objects (split the message)" : NULL;
      reason = ++depth > max_depth ? "nested more than %d deep" : reason;
      at += !reason;
    }
  }
  *offset = (size_t)(at - (cursor)text);
  return reason;
}

// What the parts of the JSON codec share.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// The field of a decoded object's metatable that holds the set of its null keys.
#define MP_JSON_NULLS "__nulls"

// How many of the first bytes are whole UTF-8 characters. The text must lie within a string that ends in a NUL.
// It sets `beyond_ascii` if one of them is.
size_t mp_utf8_span(const char *text, size_t size, bool *beyond_ascii);

// How many of the first bytes are ASCII that JSON writes without an escape.
size_t mp_plain_span(const char *text, size_t size);

// The length of the character of two or more bytes that starts here, or 0 if it is not UTF-8.
size_t mp_character_size(const char *text);

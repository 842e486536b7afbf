// What the parts of the JSON codec share.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// The field of a decoded object's metatable that holds the set of its null keys.
#define MP_JSON_NULLS "__nulls"

bool mp_is_utf8(const char *text, size_t size);

// Checks the tokens and the size of a text that is followed by a NUL. Gives NULL, or a reason and its offset.
// A reason is a format for `lua_pushfstring` that may take `max_depth`.
const char *mp_json_check(const char *text, size_t size, int max_depth, size_t *offset);

// W3C's `traceparent` header.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MP_TRACEPARENT_SIZE 55

// Whether it is a valid one of version 00.
bool mp_is_traceparent(const char *text, size_t size);

// AMQP methods as a name and a table of fields.
#pragma once

#include "bindings/amqp/codec.h"

struct mp_method;

// Each gives NULL for a method that is not known, or that carries content.
const struct mp_method *mp_method_named(const char *name);
const struct mp_method *mp_method_numbered(amqp_method_number_t number);

amqp_method_number_t mp_method_number(const struct mp_method *method);
bool mp_method_has_table(const struct mp_method *method);

// rabbitmq-c's struct for the method, in the conversion's pool, from the table or nil at `index`.
void *mp_to_method(lua_State *L, struct mp_conversion *conversion, const struct mp_method *method, int index);

// Pushes the name and the fields.
void mp_push_method(lua_State *L, const struct mp_conversion *conversion, const struct mp_method *method,
                    const void *decoded);

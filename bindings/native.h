// The `moonpost.native` module and its parts. Its contract is scripts/moonpost/types/native.lua.
#pragma once

#include <lua.h>

__attribute__((visibility("default"))) int luaopen_moonpost_native(lua_State *L);

// Each adds its functions to the table on top of the stack.
void mp_add_amqp_codec(lua_State *L);
void mp_add_bytes(lua_State *L);
void mp_add_crypto(lua_State *L);
void mp_add_conversions(lua_State *L);
void mp_add_json_decode(lua_State *L);
void mp_add_json_encode(lua_State *L);
void mp_add_otlp(lua_State *L);
void mp_add_records(lua_State *L);
void mp_add_traceparent(lua_State *L);
void mp_add_url(lua_State *L);
void mp_add_http_text(lua_State *L);
void mp_add_zone(lua_State *L);

// Puts `moonpost.native` together.
#include "bindings/native.h"

#include "bindings/shared/value.h"
#include "runtime/budget.h"
#include "runtime/watchdog.h"

static int can_yield(lua_State *L) {
  lua_pushboolean(L, lua_tothread(L, 1) == L && lua_isyieldable(L));
  return 1;
}

int luaopen_moonpost_native(lua_State *L) {
  lua_newtable(L);
  lua_pushcfunction(L, can_yield);
  lua_setfield(L, -2, "can_yield");
  mp_add_bytes(L);
  mp_add_conversions(L);
  mp_add_traceparent(L);
  mp_add_url(L);
  mp_add_http_text(L);
  mp_add_zone(L);

  lua_newtable(L);
  mp_add_values(L);
  mp_add_json_decode(L);
  mp_add_json_encode(L);
  lua_setfield(L, -2, "json");

  lua_newtable(L);
  mp_add_amqp_codec(L);
  mp_add_records(L);
  lua_setfield(L, -2, "amqp");

  lua_newtable(L);
  mp_add_crypto(L);
  lua_setfield(L, -2, "crypto");

  lua_newtable(L);
  mp_add_otlp(L);
  lua_setfield(L, -2, "otlp");

  mp_push_watchdog(L);
  lua_setfield(L, -2, "watchdog");

  mp_push_budget_maker(L);
  lua_setfield(L, -2, "budget");
  return 1;
}

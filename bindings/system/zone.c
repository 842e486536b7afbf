// `native.zone`: a time zone's offset at any moment, from the system's tzdata.
//
// The C library can only answer for the whole process, through TZ, which other threads read. GLib's zones are values.
#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <glib.h>

#define ZONE "moonpost.Zone"

struct zone {
  GTimeZone *rules;
};

static int zone_find(lua_State *L) {
  const char *name = mp_check_text(L, 1);
  struct zone *self = mp_object(L, ZONE, sizeof *self, 0);
  self->rules = g_time_zone_new_identifier(name);
  return self->rules ? 1 : mp_fail(L, "no such time zone");
}

static int zone_offset(lua_State *L) {
  struct zone *self = mp_self(L, ZONE);
  luaL_argcheck(L, self->rules, 1, "is closed");
  int interval = g_time_zone_find_interval(self->rules, G_TIME_TYPE_UNIVERSAL, luaL_checkinteger(L, 2));
  lua_pushinteger(L, g_time_zone_get_offset(self->rules, interval));
  return 1;
}

static int zone_close(lua_State *L) {
  struct zone *self = mp_self(L, ZONE);
  if (self->rules) {
    g_time_zone_unref(self->rules);
    self->rules = NULL;
  }
  return 0;
}

void mp_add_zone(lua_State *L) {
  static const luaL_Reg methods[] = {{"offset", zone_offset}, {"close", zone_close}, {NULL, NULL}};
  mp_class(L, ZONE, methods);
  lua_pushcfunction(L, zone_find);
  lua_setfield(L, -2, "zone");
}

// `host.resolver`: the numeric addresses of a name, for libraries that would block on it.
#include "runtime/resolver.h"

#include "bindings/host.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"

#include <stdio.h>

#define LOOKUP "moonpost.Lookup"

struct lookup {
  struct mp_source source;
  struct mp_lookup *pending;
  struct addrinfo *addresses;
  char reason[384];
};

static void resolved(void *owner, struct addrinfo *addresses, const char *reason) {
  struct lookup *self = owner;
  self->pending = NULL;
  self->addresses = addresses;
  snprintf(self->reason, sizeof self->reason, "%s", reason ? reason : "");
  mp_ready(&self->source);
}

static int resolver_lookup(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  const char *name = mp_check_text(L, 2);
  struct lookup *self = mp_object(L, LOOKUP, sizeof *self, 0);
  self->source.id = id;
  self->pending = mp_resolve(name, 0, resolved, self);
  if (!self->pending) {
    resolved(self, NULL, "cannot start a look-up: not enough memory");
  }
  return 1;
}

static int lookup_result(lua_State *L) {
  struct lookup *self = mp_self(L, LOOKUP);
  if (!self->addresses) {
    return mp_fail(L, "%s", self->reason[0] ? self->reason : "the look-up has no result");
  }
  lua_newtable(L);
  lua_Integer count = 0;
  for (struct addrinfo *address = self->addresses; address; address = address->ai_next) {
    char text[NI_MAXHOST];
    if (getnameinfo(address->ai_addr, address->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST) == 0) {
      lua_pushstring(L, text);
      lua_rawseti(L, -2, ++count);
    }
  }
  return 1;
}

static int lookup_close(lua_State *L) {
  struct lookup *self = mp_self(L, LOOKUP);
  if (self->pending) {
    mp_resolve_cancel(self->pending);
    self->pending = NULL;
  }
  if (self->addresses) {
    freeaddrinfo(self->addresses);
    self->addresses = NULL;
  }
  mp_forget(&self->source);
  return 0;
}

int mp_open_resolver(lua_State *L) {
  static const luaL_Reg methods[] = {{"result", lookup_result}, {"close", lookup_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"lookup", resolver_lookup}, {NULL, NULL}};
  mp_class(L, LOOKUP, methods);
  luaL_newlib(L, functions);
  return 1;
}

// Addresses from Lua, and a socket's state for it.
#include "bindings/shared/socket.h"

#include "bindings/shared/object.h"

#include <stdint.h>

void mp_connect(lua_State *L, struct mp_socket *socket) {
  socket->source.id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  const char *host = mp_text_field(L, 2, "host");
  lua_getfield(L, 2, "port");
  lua_Integer port = lua_tointeger(L, -1);
  luaL_argcheck(L, host && lua_isinteger(L, -1) && port >= 0 && port <= UINT16_MAX, 2, "needs a host and a port");
  struct mp_tls tls = {0};
  lua_getfield(L, 2, "tls");
  bool secure = lua_toboolean(L, -1);
  if (secure) {
    luaL_argcheck(L, lua_istable(L, -1), 2, "tls must be a table");
    tls.ca = mp_text_field(L, -1, "ca");
    tls.cert = mp_text_field(L, -1, "cert");
    tls.key = mp_text_field(L, -1, "key");
    tls.name = mp_text_field(L, -1, "name");
    tls.name = tls.name ? tls.name : host;
  }
  mp_socket_connect(socket, host, (int)port, secure ? &tls : NULL);
  lua_pop(L, 2);
}

char *mp_room(lua_State *L, struct mp_socket *socket, size_t size) {
  char *room = mp_buffer_reserve(&socket->output, size);
  if (!room) {
    mp_no_memory(L);
  }
  return room;
}

int mp_push_traffic(lua_State *L, const struct mp_socket *socket) {
  lua_pushinteger(L, socket->received);
  lua_pushinteger(L, (lua_Integer)mp_buffer_size(&socket->output));
  return 2;
}

int mp_push_end(lua_State *L, struct mp_socket *socket) {
  if (!socket->reason[0]) {
    return 0;
  }
  lua_pushliteral(L, "closed");
  lua_pushstring(L, socket->reason);
  socket->reason[0] = '\0';
  mp_buffer_free(&socket->input);
  return 2;
}

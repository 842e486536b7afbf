// What the AMQP and Redis sockets have in common towards Lua.
#pragma once

#include "runtime/socket.h"

// Connects as `connect(id, address)` asks, from the first two arguments.
void mp_connect(lua_State *L, struct mp_socket *socket);

// Room in the output; it raises if there is none.
char *mp_room(lua_State *L, struct mp_socket *socket, size_t size);

// The results of `traffic`.
int mp_push_traffic(lua_State *L, const struct mp_socket *socket);

// The results of `next` when the input holds no event: "closed" once after a failure, and otherwise nothing.
int mp_push_end(lua_State *L, struct mp_socket *socket);

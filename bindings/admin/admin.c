// `host.admin`: an HTTP server whose requests Lua answers. The contract is types/admin.lua.
#include "bindings/admin/server.h"
#include "bindings/host.h"
#include "bindings/shared/object.h"

#include <errno.h>
#include <string.h>

#define SERVER "moonpost.HttpServer"
#define MOST_HEADERS 100

static lua_Number number_field(lua_State *L, const char *name) {
  lua_getfield(L, 2, name);
  lua_Number value = lua_tonumber(L, -1);
  luaL_argcheck(L, value > 0 && value < 1e9, 2, "needs connections, seconds and room above zero");
  lua_pop(L, 1);
  return value;
}

static int admin_listen(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  const char *address = mp_text_field(L, 2, "address");
  luaL_argcheck(L, address, 2, "needs an address");
  lua_getfield(L, 2, "port");
  const char *port = lua_pushfstring(L, "%I", luaL_checkinteger(L, -1));

  struct mp_server *self = mp_object(L, SERVER, sizeof *self, 0);
  self->source.id = id;
  self->most_clients = (unsigned)number_field(L, "connections");
  self->seconds = number_field(L, "seconds");
  self->room = (size_t)number_field(L, "room");
  lua_getfield(L, 2, "small");
  self->small = (size_t)lua_tointeger(L, -1);
  lua_pop(L, 1);
  int bound = mp_server_open(self, address, port);
  if (bound < 0) {
    return mp_fail(L, "%s", strerror(errno));
  }
  lua_pushinteger(L, bound);
  return 2;
}

// Lua may raise, so it is not called from inside libmicrohttpd: the headers are noted first.
struct headers {
  int count;
  const char *texts[2 * MOST_HEADERS];
};

static enum MHD_Result note_header(void *owner, enum MHD_ValueKind kind, const char *name, const char *value) {
  (void)kind;
  struct headers *headers = owner;
  if (headers->count == 2 * MOST_HEADERS) {
    return MHD_NO;
  }
  headers->texts[headers->count++] = name;
  headers->texts[headers->count++] = value ? value : "";
  return MHD_YES;
}

static void set_text(lua_State *L, const char *name, const char *text) {
  lua_pushstring(L, text);
  lua_setfield(L, -2, name);
}

static void push_request(lua_State *L, struct mp_client *client) {
  struct headers headers = {0};
  bool crowded = MHD_get_connection_values(client->connection, MHD_HEADER_KIND, note_header, &headers) > MOST_HEADERS;
  lua_createtable(L, 0, 8);
  lua_pushinteger(L, client->ticket);
  lua_setfield(L, -2, "ticket");
  set_text(L, "method", client->method);
  set_text(L, "target", client->target);
  set_text(L, "dropped", crowded ? "headers" : client->dropped);
  lua_createtable(L, headers.count, 0);
  for (int index = 0; index < headers.count; index++) {
    lua_pushstring(L, headers.texts[index]);
    lua_rawseti(L, -2, index + 1);
  }
  lua_setfield(L, -2, "headers");
  if (client->phase == MP_WHOLE_WITH_LUA) {
    size_t size = mp_buffer_size(&client->body);
    lua_pushlstring(L, size > 0 ? mp_buffer_bytes(&client->body) : "", size);
    lua_setfield(L, -2, "body");
  }
}

static int server_next(lua_State *L) {
  struct mp_server *self = mp_self(L, SERVER);
  struct mp_client *client;
  TAILQ_FOREACH(client, &self->clients, link) {
    if (client->news) {
      push_request(L, client);
      client->news = false;
      mp_client_drop_body(client);
      return 1;
    }
  }
  return 0;
}

// Gives NULL once the server is closed.
static struct mp_client *check_client(lua_State *L) {
  struct mp_server *self = mp_self(L, SERVER);
  lua_Integer ticket = luaL_checkinteger(L, 2);
  struct mp_client *client;
  TAILQ_FOREACH(client, &self->clients, link) {
    if (client->ticket == ticket && mp_client_with_lua(client)) {
      return client;
    }
  }
  return NULL;
}

static int server_admit(lua_State *L) {
  size_t limit = (size_t)luaL_checkinteger(L, 3);
  struct mp_client *client = check_client(L);
  if (client) {
    luaL_argcheck(L, client->phase == MP_HEAD_WITH_LUA, 2, "has its body already");
    client->limit = limit;
    mp_client_resume(client, MP_ADMITTED);
  }
  return 0;
}

static int server_reply(lua_State *L) {
  size_t size;
  unsigned status = (unsigned)luaL_checkinteger(L, 3);
  luaL_checktype(L, 4, LUA_TTABLE);
  const char *body = luaL_checklstring(L, 5, &size);
  struct mp_client *client = check_client(L);
  if (!client) {
    return 0;
  }
  if (client->response) {
    MHD_destroy_response(client->response);
  }
  client->status = status;
  client->response = MHD_create_response_from_buffer(size, (void *)body, MHD_RESPMEM_MUST_COPY);
  for (lua_pushnil(L); client->response && lua_next(L, 4); lua_pop(L, 1)) {
    luaL_argcheck(L, lua_type(L, -2) == LUA_TSTRING, 4, "must map names to texts");
    if (MHD_add_response_header(client->response, mp_check_text(L, -2), mp_check_text(L, -1)) == MHD_NO) {
      return luaL_error(L, "the header %s cannot be sent", lua_tostring(L, -2));
    }
  }
  mp_client_resume(client, MP_REPLYING);
  return 0;
}

static int server_close(lua_State *L) {
  mp_server_close(mp_self(L, SERVER));
  return 0;
}

int mp_open_admin(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"next", server_next}, {"admit", server_admit}, {"reply", server_reply}, {"close", server_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"listen", admin_listen}, {NULL, NULL}};
  mp_class(L, SERVER, methods);
  luaL_newlib(L, functions);
  return 1;
}

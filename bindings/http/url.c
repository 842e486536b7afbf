// URLs and percent-encoding, through libcurl.
#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <curl/curl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define ENCODING_HINT "in a user name or password, write / # ? @ : ; and a space as %2F %23 %3F %40 %3A %3B %20"
// libcurl takes no more.
#define LONGEST 2000000

// What libcurl has allocated and Lua has not yet copied.
struct held {
  CURLU *url;
  char *part, *converted;
};

static void push_converted(lua_State *L, struct held *self, const char *text, size_t size, bool decode) {
  int length = 0;
  curl_free(self->converted);
  self->converted =
      decode ? curl_easy_unescape(NULL, text, (int)size, &length) : curl_easy_escape(NULL, text, (int)size);
  if (!self->converted) {
    mp_no_memory(L);
  }
  lua_pushlstring(L, self->converted, decode ? (size_t)length : strlen(self->converted));
}

static const char *get_part(lua_State *L, struct held *self, CURLUPart part) {
  curl_free(self->part);
  self->part = NULL;
  if (curl_url_get(self->url, part, &self->part, 0) == CURLUE_OUT_OF_MEMORY) {
    mp_no_memory(L);
  }
  return self->part;
}

static void set_part(lua_State *L, struct held *self, CURLUPart part, const char *name) {
  const char *text = get_part(L, self, part);
  if (!text) {
    return;
  }
  if (part == CURLUPART_USER || part == CURLUPART_PASSWORD) {
    push_converted(L, self, text, strlen(text), true);
  } else if (part == CURLUPART_PORT) {
    lua_pushinteger(L, strtol(text, NULL, 10));
  } else if (part == CURLUPART_HOST && text[0] == '[') {
    lua_pushlstring(L, text + 1, strlen(text) - 2);
  } else {
    lua_pushstring(L, text);
  }
  lua_setfield(L, -2, name);
}

static int parse(lua_State *L) {
  struct held *self = lua_touserdata(L, 1);
  size_t size;
  const char *text = lua_tolstring(L, 2, &size);
  self->url = curl_url();
  CURLUcode code = self->url ? curl_url_set(self->url, CURLUPART_URL, text, CURLU_NON_SUPPORT_SCHEME | CURLU_PATH_AS_IS)
                             : CURLUE_OUT_OF_MEMORY;
  if (code == CURLUE_OUT_OF_MEMORY) {
    mp_no_memory(L);
  }
  // In a mail URL, libcurl takes what follows a ";" away from the user name or password.
  if (code != CURLUE_OK || strlen(text) != size || get_part(L, self, CURLUPART_OPTIONS) ||
      !get_part(L, self, CURLUPART_HOST)) {
    const char *cause = code != CURLUE_OK ? curl_url_strerror(code) : "it has no host, or a character out of place";
    bool has_login = strchr(text, '@') && strstr(text, "://");
    return luaL_error(L, "not a URL: %s (%s)", cause,
                      has_login ? ENCODING_HINT : "write it as scheme://host:port/path");
  }
  lua_createtable(L, 0, 8);
  set_part(L, self, CURLUPART_SCHEME, "scheme");
  set_part(L, self, CURLUPART_HOST, "host");
  set_part(L, self, CURLUPART_PORT, "port");
  set_part(L, self, CURLUPART_USER, "user");
  set_part(L, self, CURLUPART_PASSWORD, "password");
  set_part(L, self, CURLUPART_PATH, "path");
  set_part(L, self, CURLUPART_QUERY, "query");
  set_part(L, self, CURLUPART_FRAGMENT, "fragment");
  return 1;
}

static int decode(lua_State *L) {
  push_converted(L, lua_touserdata(L, 1), lua_tostring(L, 2), lua_rawlen(L, 2), true);
  return 1;
}

static int encode(lua_State *L) {
  push_converted(L, lua_touserdata(L, 1), lua_tostring(L, 2), lua_rawlen(L, 2), false);
  return 1;
}

static int run(lua_State *L, lua_CFunction body) {
  size_t size;
  luaL_checklstring(L, 1, &size);
  if (size > LONGEST && body == parse) {
    return mp_fail(L, "not a URL: it is longer than %d bytes", LONGEST);
  }
  luaL_argcheck(L, size <= LONGEST, 1, "is longer than 2,000,000 bytes");
  struct held self = {0};
  int status = mp_try(L, body, &self, 1);
  curl_free(self.converted);
  curl_free(self.part);
  curl_url_cleanup(self.url);
  return mp_outcome(L, status);
}

static int native_parse_url(lua_State *L) {
  return run(L, parse);
}

static int native_url_decode(lua_State *L) {
  return run(L, decode);
}

static int native_url_encode(lua_State *L) {
  return run(L, encode);
}

void mp_add_url(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"parse_url", native_parse_url},
      {"url_decode", native_url_decode},
      {"url_encode", native_url_encode},
      {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

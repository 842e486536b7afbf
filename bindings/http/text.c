// The parts of HTTP that do no I/O: `native.http_date`, `native.resolve_url` and `native.ascii_host`.
#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <curl/curl.h>
#include <glib.h>
#include <stdio.h>

#define LONGEST_URL 16384
#define LONGEST_HOST 255

static int http_date(lua_State *L) {
  time_t moment = curl_getdate(luaL_checkstring(L, 1), NULL);
  if (moment < 0) {
    return mp_fail(L, "not a date");
  }
  lua_pushinteger(L, moment);
  return 1;
}

static int resolve_url(lua_State *L) {
  const char *base = mp_check_text(L, 1);
  const char *reference = mp_check_text(L, 2);
  char copy[LONGEST_URL]; // Lua may raise while it takes the result, so libcurl's memory is freed first.
  char *resolved = NULL;
  CURLU *url = curl_url();
  CURLUcode code = curl_url_set(url, CURLUPART_URL, base, 0);
  code = code ? code : curl_url_set(url, CURLUPART_URL, reference, CURLU_NON_SUPPORT_SCHEME | CURLU_ALLOW_SPACE);
  code = code ? code : curl_url_get(url, CURLUPART_URL, &resolved, 0);
  int size = code ? 0 : snprintf(copy, sizeof copy, "%s", resolved);
  curl_free(resolved);
  curl_url_cleanup(url);
  if (code || size >= LONGEST_URL) {
    return mp_fail(L, "%s", code ? curl_url_strerror(code) : "the URL is too long");
  }
  lua_pushstring(L, copy);
  return 1;
}

// libcurl would do this too, but only under a UTF-8 locale.
static int ascii_host(lua_State *L) {
  const char *name = mp_check_text(L, 1);
  char copy[LONGEST_HOST + 1];
  char *ascii = g_utf8_validate(name, -1, NULL) ? g_hostname_to_ascii(name) : NULL;
  int size = ascii ? snprintf(copy, sizeof copy, "%s", ascii) : 0;
  g_free(ascii);
  if (size == 0 || size > LONGEST_HOST) {
    return mp_fail(L, "not a host name");
  }
  lua_pushstring(L, copy);
  return 1;
}

void mp_add_http_text(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"http_date", http_date}, {"resolve_url", resolve_url}, {"ascii_host", ascii_host}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}

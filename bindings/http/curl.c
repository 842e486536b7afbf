// Sets up libcurl's handles.
#include "bindings/http/curl.h"

#include "bindings/shared/object.h"

#include <fcntl.h>
#include <stdbool.h>

// A program from `os.execute` or `io.popen` would otherwise hold the connection open, and could use it.
static int keep_from_children(void *unused, curl_socket_t socket, curlsocktype purpose) {
  (void)unused, (void)purpose;
  return fcntl(socket, F_SETFD, FD_CLOEXEC) == 0 ? CURL_SOCKOPT_OK : CURL_SOCKOPT_ERROR;
}

static void set_trust(CURL *easy, const char *ca) {
  char *folder = NULL;
  curl_easy_getinfo(easy, CURLINFO_CAPATH, &folder);
  // The system's bundle is parsed whole for each connection, which holds the thread for tens of milliseconds. Its
  // folder has the same certificates, and only the one that is needed is read.
  if (ca || folder) {
    curl_easy_setopt(easy, CURLOPT_CAINFO, ca);
  }
  if (ca) {
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
  }
}

void mp_curl_open(lua_State *L, int index, const char *protocols, CURL **easy) {
  static bool started;
  started = started || curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
  *easy = started ? curl_easy_init() : NULL;
  if (!*easy || curl_easy_setopt(*easy, CURLOPT_PROTOCOLS_STR, protocols) != CURLE_OK) {
    luaL_error(L, "libcurl cannot start for %s", protocols);
  }
  curl_easy_setopt(*easy, CURLOPT_URL, mp_text_field(L, index, "url"));
  curl_easy_setopt(*easy, CURLOPT_SSLCERT, mp_text_field(L, index, "cert"));
  curl_easy_setopt(*easy, CURLOPT_SSLKEY, mp_text_field(L, index, "key"));
  curl_easy_setopt(*easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(*easy, CURLOPT_SOCKOPTFUNCTION, keep_from_children);
  curl_easy_setopt(*easy, CURLOPT_TCP_KEEPALIVE, 1L);
  // Without this, giving up during a name look-up waits for the resolver's thread. With it, that thread is left to
  // end and free its memory by itself.
  curl_easy_setopt(*easy, CURLOPT_QUICK_EXIT, 1L);
  set_trust(*easy, mp_text_field(L, index, "ca"));
}

void mp_curl_lines(lua_State *L, int index, const char *name, struct curl_slist **lines) {
  if (lua_getfield(L, index, name) == LUA_TTABLE) {
    for (lua_Integer i = 1; lua_rawgeti(L, -1, i) != LUA_TNIL; i++) {
      struct curl_slist *longer = curl_slist_append(*lines, mp_check_text(L, -1));
      if (!longer) {
        mp_no_memory(L);
      }
      *lines = longer;
      lua_pop(L, 1);
    }
    lua_pop(L, 1);
  }
  lua_pop(L, 1);
}

const char *mp_curl_cause(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ? "certificate" : NULL;
}

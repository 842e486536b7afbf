// `host.http`: one request and its reply. Redirects and deadlines are Lua's. The contract is types/http.lua.
#include "bindings/host.h"
#include "bindings/http/curl.h"
#include "bindings/http/multi.h"
#include "bindings/http/stream.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXCHANGE "moonpost.HttpExchange"
#define MAX_HEADER_LINES 500

struct exchange {
  struct mp_source source;
  struct mp_transfer transfer;
  struct mp_stream http2;
  struct curl_slist *headers;
  FILE *stream; // Writes to `body` and `size`.
  char *body;
  size_t size, room;
  int header_lines;
  bool repeatable, sent, ended;
  CURLcode code;
  const char *cause, *own_reason;
  char reason[CURL_ERROR_SIZE];
};

static size_t take_body(char *bytes, size_t one, size_t size, void *owner) {
  struct exchange *self = owner;
  if (size > self->room) {
    self->cause = "limit";
    return 0;
  }
  self->room -= size;
  return fwrite(bytes, one, size, self->stream);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the type is libcurl's.
static size_t count_header(char *line, size_t one, size_t size, void *owner) {
  (void)line, (void)one;
  struct exchange *self = owner;
  if (++self->header_lines > MAX_HEADER_LINES) {
    self->own_reason = "the reply has too many headers";
    return 0;
  }
  return size;
}

// Called once connected, before the request goes. When a reused connection closes without a reply, libcurl sends the
// request again on a new one, although the server may have acted on the first.
// NOLINTNEXTLINE(readability-non-const-parameter): the type is libcurl's.
static int before_request(void *owner, char *peer, char *local, int peer_port, int local_port) {
  (void)peer, (void)local, (void)peer_port, (void)local_port;
  struct exchange *self = owner;
  if (self->sent && !self->repeatable) {
    self->own_reason = "the server closed the connection without a reply";
    return CURL_PREREQFUNC_ABORT;
  }
  self->sent = true;
  mp_stream_end(&self->http2);
  self->http2.refused = false;
  return CURL_PREREQFUNC_OK;
}

static void ended(struct mp_transfer *transfer, CURLcode code) {
  struct exchange *self = MP_OWNER(transfer, struct exchange, transfer);
  self->ended = true;
  mp_stream_end(&self->http2);
  if (code != CURLE_OK && self->http2.refused && self->header_lines == 0) {
    self->sent = false;
    self->cause = "unprocessed";
    self->own_reason = "the server turned the request away without processing it";
  }
  self->code = fflush(self->stream) == 0 ? code : CURLE_OUT_OF_MEMORY;
  mp_ready(&self->source);
}

static int http_start(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  const char *method = mp_text_field(L, 2, "method");
  luaL_argcheck(L, method && mp_text_field(L, 2, "url"), 2, "needs a method and a URL");
  lua_getfield(L, 2, "limit");
  size_t limit = (size_t)luaL_checkinteger(L, -1);
  lua_getfield(L, 2, "repeatable");
  bool repeatable = lua_toboolean(L, -1);
  lua_getfield(L, 2, "decodes");
  bool decodes = lua_toboolean(L, -1);

  struct exchange *self = mp_object(L, EXCHANGE, sizeof *self, 1);
  self->source.id = id;
  self->transfer.ended = ended;
  self->room = limit;
  self->repeatable = repeatable;
  mp_curl_open(L, 2, "http,https", &self->transfer.easy);
  mp_curl_lines(L, 2, "headers", &self->headers);
  CURL *easy = self->transfer.easy;
  if (lua_getfield(L, 2, "body") == LUA_TSTRING) {
    curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)lua_rawlen(L, -1));
    curl_easy_setopt(easy, CURLOPT_POSTFIELDS, lua_tostring(L, -1));
  }
  lua_setiuservalue(L, -2, 1); // libcurl reads the body in place.
  if (strcmp(method, "HEAD") == 0) {
    curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
  }
  // Without its copy of the method, libcurl would send a GET or a POST.
  if (curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method) != CURLE_OK) {
    mp_no_memory(L);
  }
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, self->headers);
  curl_easy_setopt(easy, CURLOPT_ACCEPT_ENCODING, "gzip");
  curl_easy_setopt(easy, CURLOPT_HTTP_CONTENT_DECODING, (long)decodes);
  if (strncmp(mp_text_field(L, 2, "url"), "https:", strlen("https:")) == 0) {
    mp_stream_watch(&self->http2, easy);
  }
  // IPv4 and IPv6 race from the start. The usual 200 ms is a timer that fires on connected transfers too, and libcurl
  // serves all whose timers are due in one call: in a burst, hundreds of TLS handshakes at once.
  curl_easy_setopt(easy, CURLOPT_HAPPY_EYEBALLS_TIMEOUT_MS, 0L);
  curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, self->reason);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, take_body);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, self);
  curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, count_header);
  curl_easy_setopt(easy, CURLOPT_HEADERDATA, self);
  curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, before_request);
  curl_easy_setopt(easy, CURLOPT_PREREQDATA, self);
  self->stream = open_memstream(&self->body, &self->size);
  if (!self->stream) {
    mp_no_memory(L);
  }
  mp_transfer_start(&self->transfer);
  return 1;
}

static void push_headers(lua_State *L, CURL *easy) {
  lua_newtable(L);
  lua_Integer count = 0;
  for (struct curl_header *header = NULL; (header = curl_easy_nextheader(easy, CURLH_HEADER, -1, header));) {
    lua_pushstring(L, header->name);
    lua_rawseti(L, -2, ++count);
    lua_pushstring(L, header->value);
    lua_rawseti(L, -2, ++count);
  }
}

static int exchange_result(lua_State *L) {
  struct exchange *self = mp_self(L, EXCHANGE);
  luaL_argcheck(L, self->ended, 1, "has no result");
  if (self->code != CURLE_OK) {
    const char *reason = self->reason[0] ? self->reason : curl_easy_strerror(self->code);
    mp_fail(L, "%s", self->own_reason ? self->own_reason : reason);
    lua_pushstring(L, self->cause ? self->cause : mp_curl_cause(self->code));
    return 3;
  }
  long status = 0;
  curl_easy_getinfo(self->transfer.easy, CURLINFO_RESPONSE_CODE, &status);
  lua_pushinteger(L, status);
  push_headers(L, self->transfer.easy);
  lua_pushlstring(L, self->body, self->size);
  return 3;
}

static int exchange_sent(lua_State *L) {
  struct exchange *self = mp_self(L, EXCHANGE);
  lua_pushboolean(L, self->sent);
  return 1;
}

static int exchange_close(lua_State *L) {
  struct exchange *self = mp_self(L, EXCHANGE);
  mp_transfer_stop(&self->transfer);
  curl_easy_cleanup(self->transfer.easy);
  mp_stream_end(&self->http2);
  curl_slist_free_all(self->headers);
  if (self->stream) {
    fclose(self->stream);
  }
  free(self->body);
  mp_forget(&self->source);
  *self = (struct exchange){.sent = self->sent};
  return 0;
}

int mp_open_http(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"result", exchange_result}, {"sent", exchange_sent}, {"close", exchange_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"start", http_start}, {NULL, NULL}};
  mp_class(L, EXCHANGE, methods);
  luaL_newlib(L, functions);
  return 1;
}

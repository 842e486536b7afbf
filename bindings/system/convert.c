// Undoes what a sender has done to a body: compression, and a charset other than UTF-8.
#define ZLIB_CONST

#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <errno.h>
#include <iconv.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <zlib.h>

// Both wrappers are taken, since Celery labels zlib's as gzip.
#define GZIP_OR_ZLIB (32 + MAX_WBITS)
#define STEP 16384

struct inflation {
  z_stream stream;
  lua_Integer limit;
};

static int inflate_all(lua_State *L) {
  struct inflation *self = lua_touserdata(L, 1);
  z_stream *stream = &self->stream;
  luaL_Buffer plain;
  luaL_buffinit(L, &plain);
  int status = inflateInit2(stream, GZIP_OR_ZLIB);
  while (status == Z_OK) {
    stream->next_out = (Bytef *)luaL_prepbuffsize(&plain, STEP);
    stream->avail_out = STEP;
    status = inflate(stream, Z_NO_FLUSH);
    luaL_addsize(&plain, STEP - stream->avail_out);
    if ((lua_Integer)luaL_bufflen(&plain) > self->limit) {
      return luaL_error(L, "it inflates to more than the limit of %I bytes", self->limit);
    }
    // A gzip file may hold several members.
    if (status == Z_STREAM_END && stream->avail_in > 0) {
      status = inflateReset(stream);
    }
  }
  if (status == Z_MEM_ERROR) {
    mp_no_memory(L);
  }
  if (status != Z_STREAM_END) {
    return luaL_error(L, "the compressed data is damaged: %s", stream->msg ? stream->msg : "it is cut off");
  }
  luaL_pushresult(&plain);
  return 1;
}

static int native_inflate(lua_State *L) {
  size_t size;
  struct inflation self = {.stream.next_in = (const Bytef *)luaL_checklstring(L, 1, &size)};
  self.limit = luaL_checkinteger(L, 2);
  luaL_argcheck(L, size < UINT_MAX, 1, "is too long");
  self.stream.avail_in = (uInt)size;
  int status = mp_try(L, inflate_all, &self, 1);
  inflateEnd(&self.stream);
  return mp_outcome(L, status);
}

struct conversion {
  iconv_t converter;
  lua_Integer limit;
};

static int convert_all(lua_State *L) {
  const struct conversion *self = lua_touserdata(L, 1);
  size_t size;
  char *next = (char *)lua_tolstring(L, 2, &size);
  size_t left = size;
  luaL_Buffer text;
  luaL_buffinit(L, &text);
  // The last call has no input. It yields a letter that some charsets hold back in case an accent follows.
  for (bool flushed = false; !flushed;) {
    char *out = luaL_prepbuffsize(&text, STEP);
    size_t room = STEP;
    flushed = left == 0;
    if (iconv(self->converter, flushed ? NULL : &next, &left, &out, &room) == (size_t)-1 && errno != E2BIG) {
      return luaL_error(L, "byte %I begins no character of that charset", (lua_Integer)(size - left) + 1);
    }
    luaL_addsize(&text, STEP - room);
    if ((lua_Integer)luaL_bufflen(&text) > self->limit) {
      return luaL_error(L, "as UTF-8 it takes more than the limit of %I bytes", self->limit);
    }
  }
  luaL_pushresult(&text);
  return 1;
}

static int native_to_utf8(lua_State *L) {
  luaL_checkstring(L, 1);
  struct conversion self = {.limit = luaL_checkinteger(L, 3)};
  self.converter = iconv_open("UTF-8", luaL_checkstring(L, 2));
  if ((intptr_t)self.converter == -1) {
    if (errno == ENOMEM) {
      mp_no_memory(L);
    }
    lua_pushnil(L);
    lua_pushliteral(L, "no such charset is known");
    return 2;
  }
  int status = mp_try(L, convert_all, &self, 1);
  iconv_close(self.converter);
  return mp_outcome(L, status);
}

void mp_add_conversions(lua_State *L) {
  static const luaL_Reg functions[] = {{"inflate", native_inflate}, {"to_utf8", native_to_utf8}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}

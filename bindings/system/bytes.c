// Digests, bytes as text, and gzip.

// The direct digest functions need no provider, which saves an allocation in each call and megabytes in all.
#define OPENSSL_API_COMPAT 10101
#define ZLIB_CONST

#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <limits.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <zlib.h>

#define DIGEST_SIZE 14
#define GZIP_ONLY (16 + MAX_WBITS)
#define INFLATE_STEP 16384

static const unsigned char *check_bytes(lua_State *L, size_t *size) {
  return (const unsigned char *)luaL_checklstring(L, 1, size);
}

static int push_hex(lua_State *L, const unsigned char *bytes, size_t size) {
  static const char digits[] = "0123456789abcdef";
  luaL_Buffer buffer;
  char *text = luaL_buffinitsize(L, &buffer, 2 * size);
  for (size_t i = 0; i < size; i++) {
    text[2 * i] = digits[bytes[i] >> 4];
    text[2 * i + 1] = digits[bytes[i] & 15];
  }
  luaL_pushresultsize(&buffer, 2 * size);
  return 1;
}

static int native_digest(lua_State *L) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256_CTX context;
  SHA256_Init(&context);
  for (int index = 1, count = lua_gettop(L); index == 1 || index <= count; index++) {
    size_t size;
    const char *bytes = luaL_checklstring(L, index, &size);
    SHA256_Update(&context, bytes, size);
  }
  SHA256_Final(digest, &context);
  lua_pushlstring(L, (const char *)digest, DIGEST_SIZE);
  return 1;
}

static int native_sha1(lua_State *L) {
  size_t size;
  const unsigned char *bytes = check_bytes(L, &size);
  unsigned char digest[SHA_DIGEST_LENGTH];
  SHA_CTX context;
  SHA1_Init(&context);
  SHA1_Update(&context, bytes, size);
  SHA1_Final(digest, &context);
  return push_hex(L, digest, sizeof digest);
}

static int native_hex(lua_State *L) {
  size_t size;
  const unsigned char *bytes = check_bytes(L, &size);
  return push_hex(L, bytes, size);
}

// Spells each 16 random bytes as a UUID of version 4.
static int native_uuids(lua_State *L) {
  static const char digits[] = "0123456789abcdef";
  size_t size;
  const unsigned char *bytes = check_bytes(L, &size);
  size_t count = size / 16;
  luaL_Buffer buffer;
  char *text = luaL_buffinitsize(L, &buffer, 36 * count);
  for (size_t i = 0; i < 16 * count; i++) {
    size_t place = i % 16;
    int byte = place == 6 ? (bytes[i] & 0x0F) | 0x40 : bytes[i];
    byte = place == 8 ? (byte & 0x3F) | 0x80 : byte;
    if (place == 4 || place == 6 || place == 8 || place == 10) {
      *text++ = '-';
    }
    *text++ = digits[byte >> 4];
    *text++ = digits[byte & 15];
  }
  luaL_pushresultsize(&buffer, 36 * count);
  return 1;
}

static int native_base64(lua_State *L) {
  size_t size;
  const unsigned char *bytes = check_bytes(L, &size);
  luaL_argcheck(L, size < INT_MAX / 2, 1, "is too long");
  luaL_Buffer buffer;
  unsigned char *text = (unsigned char *)luaL_buffinitsize(L, &buffer, (size + 2) / 3 * 4 + 1);
  luaL_pushresultsize(&buffer, (size_t)EVP_EncodeBlock(text, bytes, (int)size));
  return 1;
}

struct inflation {
  z_stream stream;
  lua_Integer limit;
};

static int inflate_all(lua_State *L) {
  struct inflation *self = lua_touserdata(L, 1);
  z_stream *stream = &self->stream;
  luaL_Buffer plain;
  luaL_buffinit(L, &plain);
  int status = inflateInit2(stream, GZIP_ONLY);
  while (status == Z_OK) {
    stream->next_out = (Bytef *)luaL_prepbuffsize(&plain, INFLATE_STEP);
    stream->avail_out = INFLATE_STEP;
    status = inflate(stream, Z_NO_FLUSH);
    luaL_addsize(&plain, INFLATE_STEP - stream->avail_out);
    if ((lua_Integer)luaL_bufflen(&plain) > self->limit) {
      return luaL_error(L, "the gzip data inflates to more than the limit of %I bytes", self->limit);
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
    return luaL_error(L, "the gzip data is damaged: %s", stream->msg ? stream->msg : "it is cut off");
  }
  luaL_pushresult(&plain);
  return 1;
}

static int native_gunzip(lua_State *L) {
  size_t size;
  struct inflation self = {.stream.next_in = check_bytes(L, &size)};
  self.limit = luaL_checkinteger(L, 2);
  luaL_argcheck(L, size < UINT_MAX, 1, "is too long");
  self.stream.avail_in = (uInt)size;
  int status = mp_try(L, inflate_all, &self, 1);
  inflateEnd(&self.stream);
  return mp_outcome(L, status);
}

void mp_add_bytes(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"digest", native_digest}, {"sha1", native_sha1},     {"hex", native_hex}, {"uuids", native_uuids},
      {"base64", native_base64}, {"gunzip", native_gunzip}, {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

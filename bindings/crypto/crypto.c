// `native.crypto`: OpenSSL's digests, HMAC, comparison and random bytes, and text back to bytes.
#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

static const unsigned char *check_bytes(lua_State *L, int index, size_t *size) {
  const char *bytes = luaL_checklstring(L, index, size);
  luaL_argcheck(L, *size < INT_MAX, index, "is too long");
  return (const unsigned char *)bytes;
}

// An error that stayed in OpenSSL's queue would be blamed on the next TLS connection of this thread.
static int refuse(lua_State *L, const char *reason) {
  ERR_clear_error();
  return mp_fail(L, "%s", reason);
}

static int crypto_digest(lua_State *L) {
  size_t size;
  const EVP_MD *kind = EVP_get_digestbyname(mp_check_text(L, 1));
  const unsigned char *bytes = check_bytes(L, 2, &size);
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned length;
  if (!kind || !EVP_Digest(bytes, size, digest, &length, kind, NULL)) {
    return refuse(L, "OpenSSL has no such digest");
  }
  lua_pushlstring(L, (const char *)digest, length);
  return 1;
}

static int crypto_hmac(lua_State *L) {
  size_t key_size, size;
  const EVP_MD *kind = EVP_get_digestbyname(mp_check_text(L, 1));
  const unsigned char *key = check_bytes(L, 2, &key_size), *bytes = check_bytes(L, 3, &size);
  unsigned char mac[EVP_MAX_MD_SIZE];
  unsigned length;
  if (!kind || !HMAC(kind, key, (int)key_size, bytes, size, mac, &length)) {
    return refuse(L, "OpenSSL has no such digest");
  }
  lua_pushlstring(L, (const char *)mac, length);
  return 1;
}

static int crypto_equal(lua_State *L) {
  size_t size, other_size;
  const unsigned char *bytes = check_bytes(L, 1, &size), *other = check_bytes(L, 2, &other_size);
  lua_pushboolean(L, size == other_size && CRYPTO_memcmp(bytes, other, size) == 0);
  return 1;
}

static int crypto_random(lua_State *L) {
  lua_Integer count = luaL_checkinteger(L, 1);
  luaL_argcheck(L, count >= 0 && count < INT_MAX, 1, "is out of range");
  luaL_Buffer buffer;
  if (RAND_bytes((unsigned char *)luaL_buffinitsize(L, &buffer, (size_t)count), (int)count) != 1) {
    return refuse(L, "OpenSSL has no random bytes");
  }
  luaL_pushresultsize(&buffer, (size_t)count);
  return 1;
}

static int crypto_unbase64(lua_State *L) {
  size_t size;
  const unsigned char *text = check_bytes(L, 1, &size);
  luaL_Buffer buffer;
  int length = EVP_DecodeBlock((unsigned char *)luaL_buffinitsize(L, &buffer, size / 4 * 3 + 3), text, (int)size);
  if (length < 0) {
    return refuse(L, "it is not base64");
  }
  // OpenSSL counts a zero byte for each "=".
  for (size_t back = 1; back <= 2 && length > 0 && text[size - back] == '='; back++) {
    length--;
  }
  luaL_pushresultsize(&buffer, (size_t)length);
  return 1;
}

void mp_add_crypto(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"digest", crypto_digest}, {"hmac", crypto_hmac},         {"equal", crypto_equal},
      {"random", crypto_random}, {"unbase64", crypto_unbase64}, {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

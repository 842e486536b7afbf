// Digests, and bytes as text.

// The direct digest functions need no provider, which saves an allocation in each call and megabytes in all.
#define OPENSSL_API_COMPAT 10101

#include "bindings/native.h"
#include "bindings/shared/object.h"

#include <glib.h>
#include <limits.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#define DIGEST_SIZE 14
#define UUID_SIZE 16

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

// The length of the scope keeps two different pairs from being the same bytes.
static int native_identity(lua_State *L) {
  size_t scope_size, name_size;
  const char *scope = luaL_checklstring(L, 1, &scope_size);
  const char *name = luaL_checklstring(L, 2, &name_size);
  luaL_argcheck(L, scope_size <= UCHAR_MAX, 1, "is longer than 255 bytes");
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256_CTX context;
  SHA256_Init(&context);
  SHA256_Update(&context, &(unsigned char){(unsigned char)scope_size}, 1);
  SHA256_Update(&context, scope, scope_size);
  SHA256_Update(&context, name, name_size);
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

// Spells each 16 random bytes as a UUID of version 4. The list has the first one last, from where it is taken.
static int native_uuids(lua_State *L) {
  static const char digits[] = "0123456789abcdef";
  static const unsigned char places[UUID_SIZE] = {0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34};
  size_t size;
  const unsigned char *bytes = check_bytes(L, &size);
  luaL_argcheck(L, size < INT_MAX, 1, "is too long");
  int count = (int)size / UUID_SIZE;
  lua_createtable(L, count, 0);
  for (; count > 0; count--, bytes += UUID_SIZE) {
    char text[] = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    for (int i = 0; i < UUID_SIZE; i++) {
      text[places[i]] = digits[bytes[i] >> 4];
      text[places[i] + 1] = digits[bytes[i] & 15];
    }
    text[places[6]] = '4';
    text[places[8]] = digits[8 | (bytes[8] >> 4 & 3)];
    lua_pushlstring(L, text, sizeof text - 1);
    lua_rawseti(L, -2, count);
  }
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

static int native_cases(lua_State *L) {
  gunichar upper = g_unichar_toupper((gunichar)luaL_checkinteger(L, 1));
  lua_pushinteger(L, g_unichar_tolower(upper));
  lua_pushinteger(L, upper);
  return 2;
}

void mp_add_bytes(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"digest", native_digest}, {"identity", native_identity}, {"sha1", native_sha1},   {"hex", native_hex},
      {"uuids", native_uuids},   {"base64", native_base64},     {"cases", native_cases}, {NULL, NULL},
  };
  luaL_setfuncs(L, functions, 0);
}

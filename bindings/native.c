// Puts `moonpost.native` together.
#include "bindings/native.h"

int luaopen_moonpost_native(lua_State *L) {
  lua_newtable(L);
  return 1;
}

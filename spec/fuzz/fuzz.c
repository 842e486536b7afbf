// The libFuzzer program. It hands each input to the target in targets.lua that FUZZ_TARGET names.
//
// Lines of Lua count as coverage too, so the fuzzer finds its way through a parser in either language.
#include "bindings/host.h"
#include "runtime/state.h"
#include "spec/fuzz/frames.h"

#include <lauxlib.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNTERS 16384

__attribute__((used, section("__libfuzzer_extra_counters"))) static uint8_t counters[COUNTERS];
static lua_State *state;

static void count_line(lua_State *L, lua_Debug *frame) {
  lua_getinfo(L, "S", frame);
  counters[(frame->srclen * 7919 + (size_t)frame->linedefined * 613 + (size_t)frame->currentline) % COUNTERS]++;
}

static void check(int status) {
  if (status != LUA_OK) {
    fprintf(stderr, "%s\n", lua_tostring(state, -1));
    abort();
  }
}

static void start(void) {
  state = mp_state_new();
  if (!state) {
    abort();
  }
  mp_state_prepare(state);
  mp_preload_bindings(state);
  add_frames(state);
  check(luaL_dostring(state, "local name = os.getenv 'FUZZ_TARGET' "
                             "return assert(require('spec.fuzz.targets')[name], 'FUZZ_TARGET names no target').check"));
  lua_sethook(state, count_line, LUA_MASKLINE, 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
  if (!state) {
    start();
  }
  lua_pushvalue(state, -1);
  lua_pushlstring(state, (const char *)bytes, size);
  check(lua_pcall(state, 1, 0, 0));
  return 0;
}

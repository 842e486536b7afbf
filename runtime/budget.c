// The test kit's workers share one Lua heap with each other, with the servers and with the specs, so the heap's size
// says nothing about any of them. This wraps the allocator, and charges each block that users' code allocates to the
// budget that is in use, until the block is freed. A real worker makes no budget, and so pays nothing for this.
#include "runtime/budget.h"

#include "runtime/watchdog.h"

#include <lauxlib.h>
#include <stdint.h>
#include <stdlib.h>

#define CLASS "moonpost.budget"
#define BUCKET_BITS 14

struct budget {
  size_t used, limit, blocks;
  bool dropped; // Lua has collected it, so it goes with its last block.
};

// What Lua holds. The budget outlives it while blocks are charged to it.
struct handle {
  struct budget *budget;
};

struct charge {
  struct charge *next;
  void *block;
  struct budget *budget;
};

static struct charge *buckets[1 << BUCKET_BITS];
static struct budget *in_use;
static lua_Alloc wrapped;

// A key in the registry, for the value whose finalizer puts the state's own allocator back.
static const char UNWRAPPER;

static struct charge **bucket_of(const void *block) {
  return &buckets[((uint64_t)(uintptr_t)block * UINT64_C(0x9E3779B97F4A7C15)) >> (64 - BUCKET_BITS)];
}

static void free_if_unused(struct budget *budget) {
  if (budget->dropped && budget->blocks == 0) {
    free(budget);
  }
}

// Where a block's charge is linked, or the end of its bucket if it has none.
static struct charge **find(const void *block) {
  struct charge **link = bucket_of(block);
  while (*link && (*link)->block != block) {
    link = &(*link)->next;
  }
  return link;
}

static void refund(struct charge **link, size_t size) {
  struct charge *charge = *link;
  *link = charge->next;
  charge->budget->used -= size;
  charge->budget->blocks--;
  free_if_unused(charge->budget);
  free(charge);
}

static void *allocate(void *context, void *block, size_t old_size, size_t new_size) {
  struct charge **link = find(block);
  // A block that was not charged, such as a table of ours that grows under a handler, stays free.
  struct budget *payer = in_use && new_size > 0 && (!block || *link) && mp_watchdog_entered() ? in_use : NULL;
  size_t held = block ? old_size : 0;
  if (payer && new_size > held && payer->used + (new_size - held) > payer->limit) {
    return NULL;
  }
  void *moved = wrapped(context, block, old_size, new_size);
  if (*link && (moved || new_size == 0)) {
    refund(link, old_size);
  }
  struct charge *charge = payer && moved ? malloc(sizeof *charge) : NULL;
  if (charge) {
    *charge = (struct charge){.next = *bucket_of(moved), .block = moved, .budget = payer};
    *bucket_of(moved) = charge;
    payer->used += new_size;
    payer->blocks++;
  }
  return moved;
}

// The state is closing, and may unload this code before it frees its last block.
static int unwrap(lua_State *L) {
  void *context = NULL;
  (void)lua_getallocf(L, &context);
  lua_setallocf(L, wrapped, context);
  for (size_t index = 0; index < sizeof buckets / sizeof buckets[0]; index++) {
    while (buckets[index]) {
      refund(&buckets[index], 0);
    }
  }
  return 0;
}

static struct handle *check_handle(lua_State *L) {
  return luaL_checkudata(L, 1, CLASS);
}

static int budget_limit(lua_State *L) {
  struct budget *budget = check_handle(L)->budget;
  lua_Integer bytes = luaL_checkinteger(L, 2);
  luaL_argcheck(L, bytes >= 0, 2, "must not be negative");
  if (budget) {
    budget->limit = (size_t)bytes;
  }
  return 0;
}

static int budget_use(lua_State *L) {
  in_use = check_handle(L)->budget;
  return 0;
}

static int budget_close(lua_State *L) {
  (void)L;
  in_use = NULL;
  return 0;
}

static int budget_gc(lua_State *L) {
  struct handle *self = check_handle(L);
  if (self->budget) {
    in_use = in_use == self->budget ? NULL : in_use;
    self->budget->dropped = true;
    free_if_unused(self->budget);
    self->budget = NULL;
  }
  return 0;
}

static void wrap(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"limit", budget_limit}, {"use", budget_use}, {"__close", budget_close}, {"__gc", budget_gc}, {NULL, NULL},
  };
  luaL_newmetatable(L, CLASS);
  luaL_setfuncs(L, methods, 0);
  lua_pushvalue(L, -1);
  lua_setfield(L, -2, "__index");

  lua_newtable(L);
  lua_newtable(L);
  lua_pushcfunction(L, unwrap);
  lua_setfield(L, -2, "__gc");
  void *context = NULL;
  wrapped = lua_getallocf(L, &context);
  lua_setmetatable(L, -2);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &UNWRAPPER);
  lua_setallocf(L, allocate, context);
}

static int new_budget(lua_State *L) {
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &UNWRAPPER) == LUA_TNIL) {
    wrap(L);
  }
  struct handle *self = lua_newuserdatauv(L, sizeof *self, 0);
  self->budget = NULL;
  luaL_setmetatable(L, CLASS);
  self->budget = malloc(sizeof *self->budget);
  if (!self->budget) {
    return luaL_error(L, "not enough memory");
  }
  *self->budget = (struct budget){.limit = SIZE_MAX};
  return 1;
}

void mp_push_budget_maker(lua_State *L) {
  lua_pushcfunction(L, new_budget);
}

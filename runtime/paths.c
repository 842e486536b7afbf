// Finds the scripts relative to the running program.
#include "runtime/paths.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
  const char *scripts, *libraries;
} LAYOUTS[] = {{"scripts", "lib"}, {"../share/lua/5.4", "../lib/lua/5.4"}};

static bool beside(const char *executable, const char *relative, const char *suffix, char *found) {
  char path[PATH_MAX];
  int folder = (int)(strrchr(executable, '/') - executable);
  int length = snprintf(path, sizeof path, "%.*s/%s%s", folder, executable, relative, suffix);
  return length < (int)sizeof path && realpath(path, found);
}

bool mp_find_paths(struct mp_paths *paths) {
  if (!realpath("/proc/self/exe", paths->executable)) {
    return false;
  }
  for (size_t i = 0; i < sizeof LAYOUTS / sizeof *LAYOUTS; i++) {
    if (beside(paths->executable, LAYOUTS[i].scripts, "/moonpost/cli", paths->scripts) &&
        beside(paths->executable, LAYOUTS[i].scripts, "", paths->scripts)) {
      if (!beside(paths->executable, LAYOUTS[i].libraries, "", paths->libraries)) {
        paths->libraries[0] = '\0';
      }
      return true;
    }
  }
  return false;
}

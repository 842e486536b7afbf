// Where the program and the files that came with it are.
#pragma once

#include <limits.h>
#include <stdbool.h>

struct mp_paths {
  char executable[PATH_MAX];
  char scripts[PATH_MAX];   // Holds moonpost/.
  char libraries[PATH_MAX]; // Holds moonpost/native.so.
};

// False if the scripts are neither beside the program, as in a build tree, nor under its prefix.
bool mp_find_paths(struct mp_paths *paths);

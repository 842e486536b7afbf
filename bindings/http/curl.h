// What the HTTP and mail bindings share: libcurl's start, trust, and lists of lines.
#pragma once

#include <curl/curl.h>
#include <lua.h>

// Makes a handle for the `url`, `ca`, `cert` and `key` of the table at `index`, and stores it in `*easy` before
// anything can raise. The first call starts libcurl, so a process that makes none pays nothing for it.
void mp_curl_open(lua_State *L, int index, const char *protocols, CURL **easy);

// Appends the strings in a field of the table at `index`, if it has that field.
void mp_curl_lines(lua_State *L, int index, const char *name, struct curl_slist **lines);

// "certificate" for a server that is not trusted, else NULL.
const char *mp_curl_cause(CURLcode code);

// Preloaded into a process, this makes the look-up of "stalls.test" outlast any spec, without a name server.
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

#define STALL_SECONDS 300

typedef int lookup(const char *, const char *, const struct addrinfo *, struct addrinfo **);

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
  if (name && strcmp(name, "stalls.test") == 0) {
    sleep(STALL_SECONDS);
    return EAI_AGAIN;
  }
  return ((lookup *)dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, hints, found);
}

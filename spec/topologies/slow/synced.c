// Preloaded into Redis: notes how much of the append-only file each sync has put on the disk, in the file `synced`.
// Cutting the file to that length afterwards leaves what a power cut is sure to leave.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int descriptor) { // NOLINT(readability-inconsistent-declaration-parameter-name)
  struct stat before;
  int known = fstat(descriptor, &before);
  int result = (int)syscall(SYS_fdatasync, descriptor);
  int notes = known == 0 && result == 0 ? open("synced", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (notes >= 0) {
    dprintf(notes, "%ju %jd\n", (uintmax_t)before.st_ino, (intmax_t)before.st_size);
    close(notes);
  }
  return result;
}

/* Stands between the library and libc, so that a host can act at an exact point of the library's work on files. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Each host defines it. It is told of a call before that is made, and of a "memcpy" into a file when half is done. */
static void on_call(const char *name, const char *path);

enum { WINDOWS = 8 };
/* This thread's mappings of files. */
static _Thread_local struct {
  char *start;
  size_t length;
} windows[WINDOWS];

int mkdir(const char *path, mode_t mode) {
  on_call("mkdir", path);
  return mkdirat(AT_FDCWD, path, mode);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  on_call("open", path);
  return openat(AT_FDCWD, path, flags, mode);
}

int rename(const char *from, const char *to) {
  on_call("rename", from);
  return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

int unlink(const char *path) {
  on_call("unlink", path);
  return unlinkat(AT_FDCWD, path, 0);
}

int ftruncate64(int file, off64_t length) {
  on_call("ftruncate", "");
  return syscall(SYS_ftruncate, file, length);
}

ssize_t write(int file, const void *bytes, size_t length) {
  on_call("write", "");
  return syscall(SYS_write, file, bytes, length);
}

ssize_t pwrite64(int file, const void *bytes, size_t length, off64_t offset) {
  on_call("pwrite", "");
  return syscall(SYS_pwrite64, file, bytes, length, offset);
}

void *mmap64(void *wish, size_t length, int protection, int flags, int file, off64_t offset) {
  static _Thread_local int count;
  char *start = (char *)syscall(SYS_mmap, wish, length, protection, flags, file, offset);
  if (file >= 0) windows[count % WINDOWS].start = start, windows[count++ % WINDOWS].length = length;
  return start;
}

int munmap(void *start, size_t length) {
  for (int index = 0; index < WINDOWS; index++) windows[index].length *= windows[index].start != start;
  return syscall(SYS_munmap, start, length);
}

void *memcpy(void *to, const void *from, size_t length) {
  for (int index = 0; index < WINDOWS; index++) {
    if ((size_t)((char *)to - windows[index].start) < windows[index].length) {
      memmove(to, from, length / 2);
      on_call("memcpy", "");
      break;
    }
  }
  return memmove(to, from, length);
}

/* What the process holds. */
#include <dirent.h>
#include <malloc.h>

static inline size_t heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

static inline int open_files(void) {
  int count = 0;
  DIR *files = opendir("/proc/self/fd");
  while (readdir(files)) count++;
  closedir(files);
  return count;
}

/* Forks during each of the library's calls to libc, and so with whatever lock is held then.
 * Each child makes a capture of its own, and it prints how many did. */
#include "file_calls.h"

#include <pthread.h>
#include <sys/wait.h>

#include "numbered.h"

static bool is_child;
static atomic_int children;

static void capture(const char *folder) {
  char config[100];
  snprintf(config, sizeof config, "{\"dump_path\": \"%s\", \"task\": \"tensor\"}", folder);
  tensortap_start(session = tensortap_open(NULL, config));
  record_layer(0, 4);
  /* This is refused with a warning. */
  tensortap_scope_end(session);
  tensortap_close(session);
}

static void *fork_and_wait(void *_) {
  char folder[30];
  int status;
  snprintf(folder, sizeof folder, "child%d", children++);
  const pid_t child = fork();
  if (child == 0) is_child = true, alarm(120), capture(folder), exit(0);
  if (waitpid(child, &status, 0) != child || status != 0) abort();
  return _;
}

static void on_call(const char *name, const char *path) {
  pthread_t other;
  (void)name, (void)path;
  if (!is_child) pthread_create(&other, NULL, fork_and_wait, NULL), pthread_join(other, NULL);
}

int main(void) {
  capture("parent");
  printf("%d\n", children);
  return 0;
}

/* Not linked against the library: its symbols are there only if it is preloaded. */
#include <dirent.h>
#include <stdio.h>

#include "tensortap.h"

#pragma weak tensortap_default_session
#pragma weak tensortap_record

static int count_threads(void) {
  int threads = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) threads += task->d_name[0] != '.';
  closedir(tasks);
  return threads;
}

int main(void) {
  if (!tensortap_default_session) return puts("no library") < 0;
  const int threads_before_first_use = count_threads(), answer = 42;
  tensortap_session *session = tensortap_default_session();
  const tensortap_tensor tensor = {.data = &answer, .device = {TENSORTAP_CPU, 0}, .dtype = {TENSORTAP_INT, 32, 1}};
  tensortap_record(session, TENSORTAP_OUTPUT, "answer", &tensor);
  printf("threads %d, %s\n", threads_before_first_use, session ? "recording" : "not recording");
  return 0;
}

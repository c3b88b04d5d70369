/* stalled CONFIG RECORDS LENGTH holds the writer in its first mkdir until eight producers can go no further.
 * It prints how many tensors were taken by then, and by how much the heap had grown. */
#include "file_calls.h"

#include <pthread.h>
#include <semaphore.h>

#include "holdings.h"
#include "numbered.h"

enum { THREADS = 8 };

static sem_t is_held, may_go_on;
static atomic_int taken;
static int records, length;

static void on_call(const char *name, const char *path) {
  static atomic_bool has_held;
  if (strcmp(name, "mkdir") || !strstr(path, "step0") || atomic_exchange(&has_held, true)) return;
  sem_post(&is_held);
  sem_wait(&may_go_on);
}

static void *produce(void *thread) {
  for (int count = 0; count < records; count++, taken++) {
    record(TENSORTAP_OUTPUT, "numbers", (size_t)thread * records + count, length);
  }
  return NULL;
}

/* The calling thread is one of them. */
static int threads_awake(void) {
  int awake = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) {
    char path[300], state = 'S';
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
    FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (file) awake += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'S', fclose(file);
  }
  closedir(tasks);
  return awake;
}

int main(int argc, char **argv) {
  pthread_t producers[THREADS];
  if (argc != 4) return 2;
  records = atoi(argv[2]), length = atoi(argv[3]);
  sem_init(&is_held, 0, 0), sem_init(&may_go_on, 0, 0);
  tensortap_start(session = tensortap_open(NULL, argv[1]));
  const size_t heap_before = heap_bytes();
  for (size_t index = 0; index < THREADS; index++) pthread_create(&producers[index], NULL, produce, (void *)index);
  sem_wait(&is_held);
  for (int seen = -1; seen != taken || threads_awake() > 1; usleep(50000)) seen = taken;
  printf("%d %zd\n", taken, heap_bytes() - heap_before);
  sem_post(&may_go_on);
  for (size_t index = 0; index < THREADS; index++) pthread_join(producers[index], NULL);
  return 0;
}

/* killed CONFIG MOMENT COUNT NANOSECONDS records until SIGKILL, which comes at the COUNTth MOMENT.
 * A moment is one of the library's calls to libc, or a call of the host's, which is then given NANOSECONDS more.
 * It prints how many layers it has recorded whenever they are flushed. */
#include "file_calls.h"

#include <signal.h>
#include <time.h>

#include "numbered.h"

enum { STEPS = 6, LAYERS = 8, BETWEEN_FLUSHES = 5 };

static const char *moment = "";
static atomic_int moments_left;
static long delay;

static bool is_due(const char *name) { return !strcmp(name, moment) && --moments_left == 0; }

static void on_call(const char *name, const char *path) {
  (void)path;
  /* On some file systems nothing is mapped. */
  if (is_due(name) || (!strcmp(name, "pwrite") && is_due("memcpy"))) raise(SIGKILL);
}

static void before(const char *name) {
  timer_t timer;
  if (!is_due(name)) return;
  timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
  timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, delay}}, NULL);
}

int main(int argc, char **argv) {
  if (argc != 5) return 2;
  moment = argv[2];
  moments_left = atoi(argv[3]);
  delay = atol(argv[4]);
  before("start");
  tensortap_start(session = tensortap_open(NULL, argv[1]));
  for (int count = 1; count <= STEPS * LAYERS; count++) {
    before("record");
    record_layer(count - 1, 1 << count % LAYERS * 2);
    if (count % LAYERS == 0) before("step"), tensortap_step(session);
    if (count % BETWEEN_FLUSHES == 0) before("flush"), tensortap_flush(session), dprintf(1, "%d\n", count);
  }
  tensortap_flush(session);
  while (moments_left <= 0) pause();
  return 1;
}

/* Hosts that are hard on a guest. The argument picks one. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tensortap.h"

enum { LENGTH = 2000, THREADS = 8, RECORDS = 300 };

static tensortap_session *session;
static const int64_t shape[] = {LENGTH};
static float zeros[LENGTH];

static tensortap_tensor vector(const float *data) {
  return (tensortap_tensor){data, {TENSORTAP_CPU, 0}, 1, {TENSORTAP_FLOAT, 32, 1}, shape, NULL, 0};
}

static void start(const char *config) {
  session = tensortap_open(NULL, config);
  tensortap_start(session);
}

static void record(const char *name, tensortap_tensor tensor) {
  if (tensortap_record(session, TENSORTAP_OUTPUT, name, &tensor) != TENSORTAP_OK) puts(tensortap_last_error());
}

static void misuse(void) {
  if (!tensortap_open(NULL, "{\"level\": \"L7\"}")) puts(tensortap_last_error());
  start("{\"dump_path\": \"dump\"}");
  if (tensortap_record(session, TENSORTAP_OUTPUT, "absent", NULL)) puts(tensortap_last_error());
  tensortap_tensor on_device = vector((const float *)8), odd_dtype = vector(zeros), negative = vector(zeros);
  on_device.device.device_type = 2;
  odd_dtype.dtype.code = 9;
  negative.shape = (const int64_t[]){-1};
  record("on_device", on_device);
  record("odd_dtype", odd_dtype);
  record("negative", negative);
  record("null", vector(NULL));
  if (tensortap_record(session, 99, "role", &negative)) puts(tensortap_last_error());
  if (tensortap_scope_end(session)) puts(tensortap_last_error());
}

static void wants(void) {
  start("{\"dump_path\": \"dump\", \"step\": [1], \"statistics\": {\"list\": [\"layers.1\"]}}");
  printf("%d ", tensortap_wants(session, "layers.1", NULL));
  tensortap_step(session);
  printf("%d ", tensortap_wants(session, "layers.0", NULL));
  printf("%d ", tensortap_wants(session, "layers.1", NULL));
  printf("%d ", tensortap_wants(session, "layers.10", NULL));
  tensortap_scope_begin(session, "layers.1", NULL, NULL, 0);
  printf("%d\n", tensortap_wants(session, "mlp", NULL));
  tensortap_scope_end(session);
}

static void *produce(void *index) {
  float numbers[LENGTH] = {0};
  for (int count = 0; count < RECORDS; count++) {
    numbers[0] = (float)((size_t)index * RECORDS + count);
    record("numbers", vector(numbers));
  }
  return NULL;
}

static void threads(void) {
  pthread_t producers[THREADS];
  start("{\"dump_path\": \"dump\", \"task\": \"tensor\", \"queue_mib\": 0.01}");
  for (size_t index = 0; index < THREADS; index++) pthread_create(&producers[index], NULL, produce, (void *)index);
  for (size_t index = 0; index < THREADS; index++) pthread_join(producers[index], NULL);
}

static void forks(void) {
  start("{\"dump_path\": \"dump\"}");
  record("before", vector(zeros));
  if (fork() == 0) {
    record("child", vector(zeros));
    tensortap_step(session);
    tensortap_flush(session);
    exit(0);
  }
  wait(NULL);
  record("after", vector(zeros));
}

static void record_in_a_scope(void) {
  tensortap_scope_begin(session, "layer", NULL, NULL, 0);
  record("0", vector(zeros));
  tensortap_scope_end(session);
}

/* As a C++ model's destructor would, after the thread's own variables are gone. */
static void at_exit(void) {
  start("{\"dump_path\": \"dump\"}");
  record_in_a_scope();
  atexit(record_in_a_scope);
  exit(0);
}

/* A daemon with no standard streams, some library of which still prints. */
static void daemonised(void) {
  for (int stream = 0; stream < 3; stream++) close(stream);
  start("{\"dump_path\": \"dump\", \"task\": \"tensor\"}");
  record_in_a_scope();
  tensortap_flush(session);
  for (int stream = 0; stream < 3; stream++) (void)!write(stream, "a message for nobody", 20);
}

static void closes_default(void) {
  session = tensortap_default_session();
  record_in_a_scope();
  tensortap_close(session);
  session = tensortap_default_session();
  if (session && !tensortap_is_recording(session)) puts("finished");
}

/* The child of `forks` cannot free what the parent's writer thread held. */
const char *__asan_default_options(void) { return "detect_leaks=0"; }

int main(int argc, char **argv) {
  const char *names[] = {"misuse", "wants", "threads", "fork", "at_exit", "daemonised", "closes_default"};
  void (*hosts[])(void) = {misuse, wants, threads, forks, at_exit, daemonised, closes_default};
  for (size_t index = 0; index < sizeof names / sizeof *names && argc > 1; index++) {
    if (!strcmp(argv[1], names[index])) hosts[index]();
  }
  tensortap_close(session);
  return 0;
}

/* Records made-up work through the C API, and prints the seconds until all of it could be read.
 *
 *   c_api CONFIG_JSON DTYPE LAYOUT STEPS CALLS ROWS COLUMNS
 *
 * Each call has one tensor. With CONFIG_JSON "read", the tensor is only read, as fast as the C library can.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tensortap.h"

enum { LAYERS = 100, CHANNELS = 64, ABSENT_BYTE = 0xff };

static const struct {
  const char *name;
  tensortap_dtype dtype;
} DTYPES[] = {
    {"float64", {TENSORTAP_FLOAT, 64, 1}},   {"float32", {TENSORTAP_FLOAT, 32, 1}},
    {"float16", {TENSORTAP_FLOAT, 16, 1}},   {"bfloat16", {TENSORTAP_BFLOAT, 16, 1}},
    {"int64", {TENSORTAP_INT, 64, 1}},       {"float8_e4m3fn", {TENSORTAP_FLOAT8_E4M3FN, 8, 1}},
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

/* Every byte is 0x30 to 0x3f but for its top bit, so that each dtype reads finite numbers of a usual size. */
static uint64_t *noise(size_t bytes) {
  uint64_t *words = malloc(bytes), state = 1;
  for (size_t i = 0; i < bytes / 8; i++) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    words[i] = ((state ^ state >> 32) & 0x8f0f0f0f8f0f0f0fu) | 0x3030303030303030u;
  }
  return words;
}

int main(int count, char **arguments) {
  if (count != 8) return 2;
  const int64_t steps = atol(arguments[4]), calls = atol(arguments[5]);
  const int64_t rows = atol(arguments[6]), columns = atol(arguments[7]);
  int64_t shape[] = {rows / CHANNELS, CHANNELS, columns}, strides[] = {CHANNELS * columns, 1, CHANNELS};
  tensortap_tensor tensor = {.device = {TENSORTAP_CPU, 0}, .ndim = 3, .shape = shape, .strides = strides};
  if (strcmp(arguments[3], "channels-last")) {
    tensor.ndim = 2, tensor.shape++, shape[1] = rows;
    tensor.strides = strcmp(arguments[3], "transposed") ? NULL : strides + 1, strides[2] = rows;
  }
  for (size_t i = 0; i < sizeof DTYPES / sizeof *DTYPES; i++) {
    if (!strcmp(arguments[2], DTYPES[i].name)) tensor.dtype = DTYPES[i].dtype;
  }
  const size_t bytes = rows * columns * tensor.dtype.bits / 8;
  uint64_t *words = noise(bytes);
  tensor.data = words;
  /* The other run of a comparison. */
  if (getenv("ONE_BIT_OFF")) words[bytes / 8 - 1] ^= 1;
  char names[LAYERS][16];
  for (int layer = 0; layer < LAYERS; layer++) sprintf(names[layer], "layers.%d", layer);

  const bool only_reads = !strcmp(arguments[1], "read");
  tensortap_session *session = only_reads ? NULL : tensortap_open(NULL, arguments[1]);
  if (!session && !only_reads) return fprintf(stderr, "%s\n", tensortap_last_error()), 2;
  const double began = now();
  tensortap_start(session);
  for (int64_t step = 0; step < steps; step++) {
    for (int64_t call = 0; call < calls; call++) {
      /* No two tensors are the same, so none is stored once for both. */
      const uint64_t number = step * calls + call;
      for (int digit = 0; digit < 8; digit++) ((uint8_t *)words)[digit] = 0x30 | (number >> 4 * digit & 15);
      if (only_reads && memchr(words, ABSENT_BYTE, bytes)) return 2;
      tensortap_scope_begin(session, names[call % LAYERS], "Layer", __FILE__, __LINE__);
      if (tensortap_record(session, TENSORTAP_OUTPUT, "0", &tensor)) return 2;
      tensortap_scope_end(session);
    }
    tensortap_step(session);
  }
  tensortap_close(session);
  printf("%f\n", now() - began);
}

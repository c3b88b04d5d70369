/* Records two steps of a tiny program through the C API.
 *
 *   cargo build --release
 *   cc examples/record.c -Iinclude -Ltarget/release -ltensortap -Wl,-rpath,"$PWD/target/release" -o record
 *   echo '{"dump_path": "dump/c", "task": "tensor"}' > config.json
 *   TENSORTAP_CONFIG=config.json ./record && tensortap show dump/c
 *
 * Without TENSORTAP_CONFIG the session is NULL, and every call does nothing.
 */
#include <stdio.h>

#include "tensortap.h"

enum { ROWS = 2, COLUMNS = 3 };

static void record(tensortap_session *session, tensortap_role role, const float *numbers) {
  static const int64_t shape[] = {ROWS, COLUMNS};
  const tensortap_tensor tensor = {
      .data = numbers, .device = {TENSORTAP_CPU, 0}, .ndim = 2, .dtype = {TENSORTAP_FLOAT, 32, 1}, .shape = shape};
  if (tensortap_record(session, role, "0", &tensor) != TENSORTAP_OK) fprintf(stderr, "%s\n", tensortap_last_error());
}

static void double_in_place(tensortap_session *session, float *numbers) {
  const bool wanted = tensortap_scope_begin(session, "double", "Scale", __FILE__, __LINE__);
  if (wanted) record(session, TENSORTAP_INPUT, numbers);
  for (int i = 0; i < ROWS * COLUMNS; i++) numbers[i] *= 2;
  if (wanted) record(session, TENSORTAP_OUTPUT, numbers);
  tensortap_scope_end(session);
}

int main(void) {
  tensortap_session *session = tensortap_default_session();
  float numbers[ROWS * COLUMNS] = {1, 2, 3, 4, 5, 6};
  for (int step = 0; step < 2; step++) {
    double_in_place(session, numbers);
    tensortap_step(session);
  }
  printf("%g\n", numbers[0]);
  return 0;
}

/* Records whose number tells their bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "tensortap.h"

static tensortap_session *session;

/* The tensor is `number`, `number + 1` and so on. */
static inline void record(tensortap_role role, const char *name, int number, int64_t length) {
  int *numbers = malloc(length * sizeof(int));
  for (int index = 0; index < length; index++) numbers[index] = number + index;
  const tensortap_tensor tensor = {numbers, {TENSORTAP_CPU, 0}, 1, {TENSORTAP_INT, 32, 1}, &length, NULL, 0};
  if (tensortap_record(session, role, name, &tensor) != TENSORTAP_OK) abort();
  free(numbers);
}

/* The weight is large enough for later steps to link to. */
static inline void record_layer(int number, int64_t length) {
  tensortap_scope_begin(session, "layer", "Dense", __FILE__, __LINE__);
  record(TENSORTAP_PARAMETER, "weight", -5000, 4096);
  record(TENSORTAP_OUTPUT, "0", number, length);
  tensortap_scope_end(session);
}

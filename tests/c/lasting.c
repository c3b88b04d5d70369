/* lasting CONFIG records 10,000 steps. After 1,000 and after all, it prints its heap's bytes and its open files. */
#define _GNU_SOURCE
#include "holdings.h"
#include "numbered.h"

int main(int argc, char **argv) {
  tensortap_start(session = tensortap_open(NULL, argv[argc - 1]));
  for (int step = 1; step <= 10000; step++) {
    tensortap_scope_begin(session, "layer", NULL, NULL, 0);
    /* A weight lasts for ten steps. There are few, since a cache of summaries grows until it is full. */
    record(TENSORTAP_PARAMETER, "weight", step / 10 % 50, 4096);
    tensortap_scope_end(session);
    tensortap_step(session);
    if (step == 1000 || step == 10000) tensortap_flush(session), printf("%zu %d\n", heap_bytes(), open_files());
  }
  return 0;
}

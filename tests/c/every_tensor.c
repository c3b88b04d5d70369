/* Records every dtype in awkward layouts, and the same bytes on every architecture. Prints the size of a page.
 *
 * With an argument, one bit differs in the tensor of that name. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tensortap.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const tensortap_dtype dtypes[] = {
    {TENSORTAP_BOOL, 8, 1},     {TENSORTAP_UINT, 8, 1},          {TENSORTAP_UINT, 16, 1},
    {TENSORTAP_UINT, 32, 1},    {TENSORTAP_UINT, 64, 1},         {TENSORTAP_INT, 8, 1},
    {TENSORTAP_INT, 16, 1},     {TENSORTAP_INT, 32, 1},          {TENSORTAP_INT, 64, 1},
    {TENSORTAP_BFLOAT, 16, 1},  {TENSORTAP_FLOAT8_E4M3FN, 8, 1}, {TENSORTAP_FLOAT8_E5M2, 8, 1},
    {TENSORTAP_FLOAT, 16, 1},   {TENSORTAP_FLOAT, 32, 1},        {TENSORTAP_FLOAT, 64, 1},
    {TENSORTAP_COMPLEX, 32, 1}, {TENSORTAP_COMPLEX, 64, 1},      {TENSORTAP_COMPLEX, 128, 1},
};

static const struct layout {
  const char *name;
  int32_t ndim;
  int64_t shape[3], strides[3], first_element, extra_bytes;
} layouts[] = {
    {"scalar", 0, {0}, {0}, 0, 0},
    {"empty", 2, {3, 0}, {0, 1}, 0, 0},
    {"whole_blocks", 1, {8192}, {1}, 0, 0},
    {"ragged", 1, {4099}, {1}, 0, 0},
    {"unaligned", 1, {4500}, {1}, 0, 1},
    {"transposed", 2, {67, 131}, {1, 67}, 0, 0},
    {"permuted", 3, {5, 33, 17}, {17, 85, 1}, 3, 0},
    {"gapped", 2, {40, 50}, {170, 3}, 0, 0},
    {"reversed", 2, {9, 500}, {-500, -1}, 4499, 0},
    {"broadcast", 3, {7, 1, 300}, {0, 999, 1}, 0, 0},
    /* Only for bfloat16: pieces are joined alike for every dtype, and emulation is slow. */
    {"several_pieces", 2, {301, 449}, {1, 301}, 0, 0},
};

static uint8_t memory[301 * 449 * 2];

/* Wild bits hold NaN, infinities and subnormals. Tame ones are floats of a usual size, which take the fast path. */
static void fill(tensortap_dtype dtype, bool is_tame) {
  static uint64_t state;
  const size_t element = dtype.bits / 8, number = dtype.code == TENSORTAP_COMPLEX ? element / 2 : element;
  for (size_t at = 0; at < sizeof memory; at++) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    memory[at] = state >> (dtype.code == TENSORTAP_BOOL ? 63 : 56);
    if (is_tame && dtype.code != TENSORTAP_BOOL && at % number == number - 1) memory[at] = (memory[at] & 0x80) | 0x3f;
  }
}

int main(int argc, char **argv) {
  tensortap_session *session = tensortap_default_session();
  for (size_t turn = 0; turn < 2 * COUNT(dtypes); turn++) {
    const tensortap_dtype dtype = dtypes[turn / 2];
    const bool is_tame = turn % 2;
    fill(dtype, is_tame);
    const struct layout *end = layouts + COUNT(layouts) - (dtype.code != TENSORTAP_BFLOAT);
    for (const struct layout *layout = layouts; layout < end; layout++) {
      char name[64];
      snprintf(name, sizeof name, "%s_%s_%u_%u", layout->name, is_tame ? "tame" : "wild", dtype.code, dtype.bits);
      const uint64_t offset = layout->first_element * dtype.bits / 8 + layout->extra_bytes;
      const tensortap_tensor tensor = {memory,        {TENSORTAP_CPU, 0}, layout->ndim, dtype,
                                       layout->shape, layout->strides,    offset};
      const bool is_changed = argc > 1 && !strcmp(name, argv[1]);
      memory[offset] ^= is_changed;
      if (tensortap_record(session, TENSORTAP_OUTPUT, name, &tensor) != TENSORTAP_OK) puts(tensortap_last_error());
      memory[offset] ^= is_changed;
    }
  }
  printf("%ld\n", sysconf(_SC_PAGESIZE));
}

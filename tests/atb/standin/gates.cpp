// gates ROUNDS asks each closed gate that many times, and prints its name, nanoseconds a call, and allocations in all.
// The capture should select count 0 of operation 2 on device 0, and nothing else.
#include <time.h>

#include <cstdio>
#include <cstdlib>

#include "probe.h"

static thread_local long allocations;

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }
}

template <class Gate>
static void measure(const char *name, long rounds, Gate isOpen) {
    // The first call reads the settings.
    if (isOpen()) return;
    long before = allocations;
    timespec began, ended;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &began);
    for (long round = 0; round < rounds; round++) isOpen();
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &ended);
    double nanoseconds = (ended.tv_sec - began.tv_sec) * 1e9 + (ended.tv_nsec - began.tv_nsec);
    long made = allocations - before;
    printf("%s %.1f %ld\n", name, nanoseconds / rounds, made);
}

int main(int, char **arguments) {
    using atb::Probe;
    long rounds = atol(arguments[1]);
    std::vector<int64_t> top{40}, inner{40, 2, 1};
    std::string type = "LinearOperation", folder = "0_424242/0/40_Decoder_layer/2_Mlp/1_LinearOperation";
    measure("IsTensorNeedSave", rounds, [&] { return Probe::IsTensorNeedSave(inner, type); });
    measure("IsTensorNeedSave(top)", rounds, [&] { return ++top[0], Probe::IsTensorNeedSave(top, type); });
    measure("UpdateConfig", rounds, [] { return Probe::UpdateConfig(), false; });
    measure("IsExecuteCountInRange", rounds, [] { return Probe::IsExecuteCountInRange(5); });
    measure("IsSaveTensorInSpecificDir", rounds, [&] { return Probe::IsSaveTensorInSpecificDir(folder); });
    measure("IsSaveTiling", rounds, [] { return Probe::IsSaveTiling(); });
}

// The part of CANN's runtime that the stand-in has, and its own few controls.
#pragma once
#include <cstddef>
#include <cstdint>

using aclError = int;
using aclrtStream = void*;
using aclrtEvent = void*;
using aclrtContext = void*;
constexpr aclError ACL_SUCCESS = 0;
enum aclDataType { ACL_DT_UNDEFINED = -1, ACL_FLOAT = 0, ACL_INT32 = 3, ACL_INT4 = 29 };
enum aclFormat { ACL_FORMAT_UNDEFINED = -1, ACL_FORMAT_ND = 2, ACL_FORMAT_FRACTAL_NZ = 29 };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST = 2 };
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 };

extern "C" {
aclError aclInit(const char* config);
aclError aclFinalize();
aclError aclrtSetDevice(int32_t device);
aclError aclrtResetDevice(int32_t device);
aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* memory);
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind);
aclError aclrtCreateStream(aclrtStream* stream);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclmdlRICaptureBegin(aclrtStream stream, int mode);
aclError aclmdlRICaptureEnd(aclrtStream stream, void** graph);

/// Runs `kernel(argument)` on the stream's thread.
void stand_in_launch(aclrtStream stream, void (*kernel)(void*), void* argument);
/// The memory behind device addresses, for kernels. It aborts unless they lie in one allocation.
void* stand_in_behind(const void* address, size_t bytes);
/// How much of its allocation lies from `address` on.
size_t stand_in_bytes_left(const void* address);
/// While held, no stream runs anything.
void stand_in_hold(bool held);
bool stand_in_is_initialised();
/// "copied" from the device and "pinned" in bytes, and tasks "captured" into graphs.
size_t stand_in_count(const char* what);
}

template <typename Kernel>
void stand_in_launch(aclrtStream stream, Kernel kernel) {
  const auto run = [](void* boxed) {
    (*static_cast<Kernel*>(boxed))();
    delete static_cast<Kernel*>(boxed);
  };
  stand_in_launch(stream, run, new Kernel(kernel));
}

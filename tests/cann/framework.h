// Plays torch_npu: it finds CANN by dlopen, keeps it local, reuses memory, and may launch from a queue thread.
#pragma once
#include "stand_in/nnopbase.h"

void* find_symbol(const char* name);

/// Calls a function of CANN's.
template <typename Result = int32_t, typename... Arguments>
Result cann(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(find_symbol(name))(arguments...);
}

/// This thread's stream.
aclrtStream stream();
/// A row-major tensor in an allocation of exactly its size, which holds 0, 1, 2, ... times `scale`.
aclTensor counting(Dims dims, float scale = 1);
aclTensor view(aclTensor base, Dims dims, Dims strides, int64_t offset);
/// Runs both phases, on the threads that TASK_QUEUE_ENABLE says.
void run(const char* name, Tensors inputs, aclTensor output);

extern "C" {
/// Gives this thread a device and a stream.
void npu_init(int device);
void npu_drain_queue();
void npu_synchronize();
/// Three layers of `x += tanh(x @ w.T)` in two scratch buffers. That layer's tanh is wrong, or none if it is -1.
void npu_forward(int faulty_layer);
/// The sum of what the last forward pass left.
double npu_result();
}

#include "framework.h"

#include <dlfcn.h>
#include <semaphore.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

namespace {

constexpr int64_t kRows = 4, kWidth = 8;

struct Call {
  void *plan, *launch;
  Tensors inputs;
  aclTensor output;
  aclrtStream stream;
  aclOpExecutor* executor = nullptr;

  void first_phase() {
    aclTensorList list;
    for (const aclTensor& input : inputs) list.members.push_back(input.storage == output.storage ? &output : &input);
    reinterpret_cast<int32_t (*)(const aclTensorList*, aclTensor*, aclOpExecutor**)>(plan)(&list, &output, &executor);
  }

  void finish() {
    if (!executor) first_phase();
    reinterpret_cast<int32_t (*)(void*, uint64_t, aclOpExecutor*, aclrtStream)>(launch)(nullptr, 0, executor, stream);
    delete this;
  }
};

struct Queue {
  std::mutex mutex;
  std::deque<Call*> calls;
  sem_t waiting, drained;
}& queue = *new Queue;

thread_local aclrtStream own_stream;
thread_local aclTensor* last_result;

int queue_mode() { return std::atoi(std::getenv("TASK_QUEUE_ENABLE") ?: "0"); }

// A null call asks to be told that all before it are launched.
void enqueue(Call* call) {
  const std::lock_guard<std::mutex> lock(queue.mutex);
  queue.calls.push_back(call);
  sem_post(&queue.waiting);
}

void serve(int device) {
  cann("aclrtSetDevice", device);
  for (;;) {
    while (sem_wait(&queue.waiting)) continue;
    queue.mutex.lock();
    Call* call = queue.calls.front();
    queue.calls.pop_front();
    queue.mutex.unlock();
    call ? call->finish() : void(sem_post(&queue.drained));
  }
}

}  // namespace

void* find_symbol(const char* name) {
  static void* const library = dlopen("libopapi.so", RTLD_LAZY | RTLD_LOCAL);
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found) std::fprintf(stderr, "%s\n", dlerror()), std::abort();
  return found;
}

aclrtStream stream() { return own_stream; }

aclTensor counting(Dims dims, float scale) {
  Dims strides(dims.size());
  int64_t count = 1;
  for (size_t axis = dims.size(); axis-- > 0; count *= dims[axis]) strides[axis] = count;
  std::vector<float> numbers(count);
  for (int64_t i = 0; i < count; i++) numbers[i] = i * scale;
  void* storage;
  cann("aclrtMalloc", &storage, count * sizeof(float), 0);
  if (count) cann("aclrtMemcpy", storage, count * sizeof(float), numbers.data(), count * sizeof(float), 1);
  return {dims, strides, {count}, 0, ACL_FLOAT, ACL_FORMAT_ND, storage};
}

aclTensor view(aclTensor base, Dims dims, Dims strides, int64_t offset) {
  return {dims, strides, base.storage_dims, offset, base.dtype, base.format, base.storage};
}

void run(const char* name, Tensors inputs, aclTensor output) {
  char planner[64];
  std::snprintf(planner, sizeof planner, "%sGetWorkspaceSize", name);
  auto* call = new Call{find_symbol(planner), find_symbol(name), inputs, output, own_stream};
  if (queue_mode() == 1) call->first_phase();
  queue_mode() ? enqueue(call) : call->finish();
}

void npu_init(int device) {
  cann("aclInit", nullptr);
  cann("aclrtSetDevice", device);
  cann("aclrtCreateStream", &own_stream);
  if (!queue_mode()) return;
  sem_init(&queue.waiting, 0, 0);
  sem_init(&queue.drained, 0, 0);
  std::thread(serve, device).detach();
}

void npu_drain_queue() {
  if (!queue_mode()) return;
  enqueue(nullptr);
  while (sem_wait(&queue.drained)) continue;
}

void npu_synchronize() {
  npu_drain_queue();
  cann("aclrtSynchronizeStream", own_stream);
}

void npu_forward(int faulty_layer) {
  const aclTensor x = counting({kRows, kWidth}, 0.01f), product = counting({kRows, kWidth}),
                  bent = counting({kRows, kWidth});
  const aclTensor weights = counting({3, kWidth, kWidth}, 0.0005f);
  for (int layer = 0; layer < 3; layer++) {
    run("aclnnMatmul", {x, view(weights, {kWidth, kWidth}, {1, kWidth}, layer * kWidth * kWidth)}, product);
    if (faulty_layer >= 0) cann<void>("stand_in_break_tanh", layer == faulty_layer);
    run("aclnnTanh", {product}, bent);
    run("aclnnInplaceAdd", {x, bent}, x);
  }
  delete last_result;
  last_result = new aclTensor(x);
}

double npu_result() {
  npu_synchronize();
  float numbers[kRows * kWidth];
  cann("aclrtMemcpy", numbers, sizeof numbers, last_result->storage, sizeof numbers, 2);
  double sum = 0;
  for (const float number : numbers) sum += number;
  return sum;
}

// libopapi.so: a few float operators that really compute. For brevity all have one signature.
#include <cmath>

#include "nnopbase.h"

namespace {

int64_t count(const aclTensor& tensor) {
  int64_t elements = 1;
  for (const int64_t length : tensor.dims) elements *= length;
  return elements;
}

float& at(const aclTensor& tensor, int64_t index) {
  int64_t place = tensor.offset;
  for (size_t axis = tensor.dims.size(); axis-- > 0; index /= tensor.dims[axis]) {
    place += index % tensor.dims[axis] * tensor.strides[axis];
  }
  return *static_cast<float*>(stand_in_behind(static_cast<float*>(tensor.storage) + place, sizeof(float)));
}

template <typename Element>
void fill(const aclTensor& out, Element element) {
  for (int64_t i = 0; i < count(out); i++) at(out, i) = element(i);
}

void add(const Tensors& in, const aclTensor& out) {
  fill(out, [&](int64_t i) { return at(in[0], i) + at(in[1], i); });
}
void copy(const Tensors& in, const aclTensor& out) {
  fill(out, [&](int64_t i) { return at(in[0], i); });
}
void tanh_of(const Tensors& in, const aclTensor& out) {
  fill(out, [&](int64_t i) { return std::tanh(at(in[0], i)); });
}
void bad_tanh(const Tensors& in, const aclTensor& out) {
  fill(out, [&](int64_t i) { return std::tanh(1.05f * at(in[0], i)); });
}
void arange(const Tensors&, const aclTensor& out) {
  fill(out, [](int64_t i) { return i; });
}
void nothing(const Tensors&, const aclTensor&) {}

void cat(const Tensors& in, const aclTensor& out) {
  fill(out, [&](int64_t i) { return i < count(in[0]) ? at(in[0], i) : at(in[1], i - count(in[0])); });
}

void matmul(const Tensors& in, const aclTensor& out) {
  const int64_t depth = in[0].dims[1], width = out.dims[1];
  fill(out, [&](int64_t i) {
    float sum = 0;
    for (int64_t k = 0; k < depth; k++) sum += at(in[0], i / width * depth + k) * at(in[1], k * width + i % width);
    return sum;
  });
}

int32_t plan(const char* name, Kernel kernel, bool as_list, const aclTensorList* inputs, aclTensor* out,
             aclOpExecutor** executor) {
  InitL2Phase1Context(name, executor);
  if (op::IsDumpEnabled()) {
    op::AddInputTensorToThreadLocalCtx(static_cast<const aclTensor*>(nullptr));
    if (as_list) op::AddInputTensorToThreadLocalCtx(inputs);
    for (const aclTensor* input : as_list ? std::vector<const aclTensor*>() : inputs->members) {
      input == out ? op::AddInputTensorToThreadLocalCtx(out) : op::AddInputTensorToThreadLocalCtx(input);
    }
    op::AddOutputTensorToThreadLocalCtx(out);
  }
  return *executor = CreateExecutor(name + 5, kernel, inputs->members, out), 0;
}

bool is_tanh_faulty;

}  // namespace

#define OPERATOR(name, kernel, as_list)                                                                   \
  int32_t name##GetWorkspaceSize(const aclTensorList* inputs, aclTensor* out, aclOpExecutor** executor) { \
    return plan(#name, kernel, as_list, inputs, out, executor);                                           \
  }                                                                                                       \
  int32_t name(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream) {            \
    InitL2Phase2Context(#name, executor);                                                                 \
    return CommonOpExecutorRun(workspace, bytes, executor, stream);                                       \
  }

extern "C" {
OPERATOR(aclnnInplaceAdd, add, false)
OPERATOR(aclnnCopy, copy, false)
OPERATOR(aclnnTanh, is_tanh_faulty ? bad_tanh : tanh_of, false)
OPERATOR(aclnnArange, arange, false)
OPERATOR(aclnnNothing, nothing, false)
OPERATOR(aclnnCat, cat, true)
OPERATOR(aclnnMatmul, matmul, false)

int32_t aclnnCustomCopyGetWorkspaceSize(const aclTensorList* inputs, aclTensor* out, aclOpExecutor** executor) {
  return *executor = CreateExecutor("CustomCopy", copy, inputs->members, out), 0;
}
int32_t aclnnCustomCopy(void*, uint64_t, aclOpExecutor* executor, aclrtStream stream) {
  return RunStandAlone(executor, stream), 0;
}

void stand_in_break_tanh(bool is_faulty) { is_tanh_faulty = is_faulty; }
}

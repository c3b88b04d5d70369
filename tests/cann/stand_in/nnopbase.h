// What operator libraries import from libnnopbase.so. Nothing here depends on the string ABI.
#pragma once
#include <acl/acl.h>

#include <vector>

using Dims = std::vector<int64_t>;

struct aclTensor {
  Dims dims, strides, storage_dims;
  int64_t offset;
  aclDataType dtype;
  aclFormat format;
  void* storage;
};

class aclTensorList {
 public:
  std::vector<const aclTensor*> members;
  const aclTensor* operator[](uint64_t index) const;
};

using Tensors = std::vector<aclTensor>;
using Kernel = void (*)(const Tensors& inputs, const aclTensor& output);
struct aclOpExecutor;

namespace op {
bool IsDumpEnabled();
void AddInputTensorToThreadLocalCtx(const aclTensor* tensor);
void AddInputTensorToThreadLocalCtx(aclTensor* tensor);
void AddInputTensorToThreadLocalCtx(const aclTensorList* list);
void AddOutputTensorToThreadLocalCtx(aclTensor* tensor);
}  // namespace op

void InitL2Phase1Context(const char* name, aclOpExecutor** executor);
void InitL2Phase2Context(const char* name, aclOpExecutor* executor);
int32_t CommonOpExecutorRun(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream);

aclOpExecutor* CreateExecutor(const char* kernel_name, Kernel kernel, std::vector<const aclTensor*> inputs,
                              aclTensor* output);
void RunStandAlone(aclOpExecutor* executor, aclrtStream stream);

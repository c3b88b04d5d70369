// libnnopbase.so: the two phases of an aclnn call, and what each tells the dump library.
#include "nnopbase.h"

#include <atomic>

#include "dump.h"

using Pointers = std::vector<const aclTensor*>;

struct PhaseContext {
  const char* name;
  int sequence;
  bool is_dumping;
  Pointers inputs, outputs;
};

struct aclOpExecutor {
  PhaseContext context;
  const char* kernel_name;
  Kernel kernel;
  Pointers inputs;
  aclTensor* output;
  bool is_repeatable;
};

namespace {

thread_local PhaseContext context;
std::atomic<int> sequence;

bool is_switched_on() { return Adx::AdumpGetDumpSwitch(Adx::DumpType::OPERATOR); }

void add(Pointers& tensors, const aclTensor* tensor) {
  if (tensor) tensors.push_back(tensor);
}

// The address has the view's offset, while the size and the shape are those of the whole storage.
void dump(const std::string& first, const std::string& second, int type, const Pointers& tensors, aclrtStream stream) {
  std::vector<Adx::TensorInfoV2> records;
  for (const aclTensor* tensor : tensors) {
    size_t bits = tensor->dtype == ACL_INT4 ? 4 : 32;
    void* address = static_cast<char*>(tensor->storage) + tensor->offset * bits / 8;
    for (const int64_t length : tensor->storage_dims) bits *= length;
    records.push_back({type, bits / 8, tensor->format, tensor->dtype, address, 0, 0, 0, tensor->storage_dims, {}});
  }
  Adx::AdumpDumpTensorV2(first, second, records, stream);
}

void launch(const aclOpExecutor& executor, aclrtStream stream) {
  Tensors inputs;
  for (const aclTensor* input : executor.inputs) inputs.push_back(*input);
  stand_in_launch(stream, [inputs, output = *executor.output, kernel = executor.kernel] { kernel(inputs, output); });
}

int32_t give(const Dims& dims, int64_t** numbers, uint64_t* count) {
  *numbers = new int64_t[*count = dims.size()];
  return std::copy(dims.begin(), dims.end(), *numbers), 0;
}

}  // namespace

const aclTensor* aclTensorList::operator[](uint64_t index) const { return members.at(index); }

bool op::IsDumpEnabled() { return context.is_dumping; }
void op::AddInputTensorToThreadLocalCtx(const aclTensor* tensor) { add(context.inputs, tensor); }
void op::AddInputTensorToThreadLocalCtx(aclTensor* tensor) { add(context.inputs, tensor); }
void op::AddOutputTensorToThreadLocalCtx(aclTensor* tensor) { add(context.outputs, tensor); }
void op::AddInputTensorToThreadLocalCtx(const aclTensorList* list) {
  for (const aclTensor* member : list->members) add(context.inputs, member);
}

void InitL2Phase1Context(const char* name, aclOpExecutor**) { context = {name, sequence++, is_switched_on(), {}, {}}; }
void InitL2Phase2Context(const char*, aclOpExecutor* executor) { context = executor->context; }

aclOpExecutor* CreateExecutor(const char* kernel_name, Kernel kernel, Pointers inputs, aclTensor* output) {
  return new aclOpExecutor{context, kernel_name, kernel, inputs, output, false};
}

int32_t CommonOpExecutorRun(void*, uint64_t, aclOpExecutor* executor, aclrtStream stream) {
  const std::string label = context.name + ("_" + std::to_string(context.sequence));
  if (context.is_dumping) {
    dump(label + "_L2", context.name, 0, context.inputs, stream);
    dump(label + "_L0", executor->kernel_name, 0, executor->inputs, stream);
  }
  launch(*executor, stream);
  if (context.is_dumping) {
    dump(label + "_L0", executor->kernel_name, 1, {executor->output}, stream);
    dump(label + "_L2", context.name, 1, context.outputs, stream);
  }
  if (!executor->is_repeatable) delete executor;
  return 0;
}

void RunStandAlone(aclOpExecutor* executor, aclrtStream stream) {
  const auto label = [] { return "L2DfxAbscent_" + std::to_string(sequence++); };
  const std::string type = std::string("_L0") + executor->kernel_name;
  if (is_switched_on()) dump(label(), type, 0, executor->inputs, stream);
  launch(*executor, stream);
  if (is_switched_on()) dump(label(), type, 1, {executor->output}, stream);
  delete executor;
}

extern "C" {
int32_t aclGetViewShape(const aclTensor* tensor, int64_t** out, uint64_t* n) { return give(tensor->dims, out, n); }
int32_t aclGetViewStrides(const aclTensor* tensor, int64_t** out, uint64_t* n) { return give(tensor->strides, out, n); }
int32_t aclGetStorageShape(const aclTensor* tensor, int64_t** out, uint64_t* n) {
  return give(tensor->storage_dims, out, n);
}
int32_t aclGetViewOffset(const aclTensor* tensor, int64_t* offset) { return *offset = tensor->offset, 0; }
int32_t aclGetDataType(const aclTensor* tensor, aclDataType* dtype) { return *dtype = tensor->dtype, 0; }
int32_t aclGetRawTensorAddr(const aclTensor* tensor, void** address) { return *address = tensor->storage, 0; }
int32_t aclGetTensorListSize(const aclTensorList* list, uint64_t* size) { return *size = list->members.size(), 0; }
int32_t aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) { return executor->is_repeatable = true, 0; }
int32_t aclDestroyAclOpExecutor(aclOpExecutor* executor) { return delete executor, 0; }
int32_t aclSetTensorAddr(aclOpExecutor*, size_t, aclTensor* tensor, void* address) {
  return tensor->storage = address, 0;
}
}

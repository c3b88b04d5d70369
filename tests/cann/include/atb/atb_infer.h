// As much of ATB as examples/record_atb.cpp uses. The tensors have ATB's fields, in its order.
#pragma once
#include <acl/acl.h>

#include <cmath>
#include <vector>

namespace atb {

using Status = int32_t;
template <typename T>
using SVector = std::vector<T>;

struct Dims {
  int64_t dims[8];
  uint64_t dimNum = 0;
};

struct TensorDesc {
  aclDataType dtype = ACL_DT_UNDEFINED;
  aclFormat format = ACL_FORMAT_UNDEFINED;
  Dims shape;
};

struct Tensor {
  TensorDesc desc;
  void *deviceData = nullptr, *hostData = nullptr;
  uint64_t dataSize = 0;
};

struct VariantPack {
  SVector<Tensor> inTensors, outTensors;
};

namespace infer {
enum ActivationType { ACTIVATION_RELU, ACTIVATION_SIGMOID };
struct ActivationParam {
  ActivationType activationType;
};
}  // namespace infer

struct Context {
  aclrtStream stream;
  Status SetExecuteStream(aclrtStream given) { return stream = given, 0; }
  aclrtStream GetExecuteStream() const { return stream; }
};

struct Operation {
  infer::ActivationType type;
  Status Setup(const VariantPack&, uint64_t& workspace_bytes, Context*) { return workspace_bytes = 0, 0; }
  Status Execute(const VariantPack& pack, uint8_t*, uint64_t, Context* context) {
    stand_in_launch(context->stream, [in = pack.inTensors[0], out = pack.outTensors[0], type = type] {
      const auto* x = static_cast<float*>(stand_in_behind(in.deviceData, in.dataSize));
      auto* y = static_cast<float*>(stand_in_behind(out.deviceData, out.dataSize));
      for (size_t i = 0; i < in.dataSize / sizeof(float); i++) {
        y[i] = type == infer::ACTIVATION_RELU ? std::fmax(x[i], 0.0f) : 1 / (1 + std::exp(-x[i]));
      }
    });
    return 0;
  }
};

inline Status CreateContext(Context** context) { return *context = new Context{}, 0; }
inline Status DestroyContext(Context* context) { return delete context, 0; }
inline Status CreateOperation(const infer::ActivationParam& param, Operation** operation) {
  return *operation = new Operation{param.activationType}, 0;
}
inline Status DestroyOperation(Operation* operation) { return delete operation, 0; }

}  // namespace atb

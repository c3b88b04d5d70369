/* A C++ ATB model that records its own tensors. With a second argument, that layer has the wrong activation.
 *
 *   cargo build --release
 *   c++ -std=c++17 examples/record_atb.cpp -Iinclude -Ltarget/release -ltensortap \
 *     -Wl,-rpath,"$PWD/target/release" \
 *     -I"$ATB_HOME_PATH/include" -L"$ATB_HOME_PATH/lib" -latb \
 *     -I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" -lascendcl -o record_atb
 *   ./record_atb dump/golden && ./record_atb dump/target 1 && tensortap compare dump/target dump/golden
 *
 * Add -D_GLIBCXX_USE_CXX11_ABI=0 if ATB_HOME_PATH ends in cxx_abi_0.
 */
#include <acl/acl.h>
#include <atb/atb_infer.h>

#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "tensortap.hpp"

constexpr int64_t kRows = 4, kWidth = 64;

void check(int status) {
  if (status == 0) return;
  std::cerr << "CANN or ATB failed with " << status << "\n";
  std::exit(1);
}

atb::Tensor described() {
  atb::Tensor tensor;
  tensor.desc = {ACL_FLOAT, ACL_FORMAT_ND, {{kRows, kWidth}, 2}};
  tensor.dataSize = kRows * kWidth * sizeof(float);
  return tensor;
}

void layer(const tensortap::Session& session, int index, bool faulty, const atb::VariantPack& pack,
           atb::Context* context) {
  atb::infer::ActivationParam param{};
  param.activationType = faulty ? atb::infer::ACTIVATION_RELU : atb::infer::ACTIVATION_SIGMOID;
  atb::Operation* operation = nullptr;
  uint64_t workspace_bytes = 0;
  void* workspace = nullptr;
  check(atb::CreateOperation(param, &operation));
  check(operation->Setup(pack, workspace_bytes, context));
  if (workspace_bytes > 0) check(aclrtMalloc(&workspace, workspace_bytes, ACL_MEM_MALLOC_HUGE_FIRST));

  // Neither record waits for the device: the copies take their turns on the stream, around the operation.
  const auto scope = session.scope(("layers." + std::to_string(index)).c_str(), "Activation");
  scope.record_all(TENSORTAP_INPUT, pack.inTensors, context->GetExecuteStream());
  check(operation->Execute(pack, static_cast<uint8_t*>(workspace), workspace_bytes, context));
  scope.record_all(TENSORTAP_OUTPUT, pack.outTensors, context->GetExecuteStream());

  check(aclrtSynchronizeStream(context->GetExecuteStream()));
  if (workspace) check(aclrtFree(workspace));
  check(atb::DestroyOperation(operation));
}

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: record_atb DUMP [FAULTY_LAYER]\n";
    return 2;
  }
  aclrtStream stream = nullptr;
  atb::Context* context = nullptr;
  check(aclInit(nullptr));
  check(aclrtSetDevice(0));
  check(aclrtCreateStream(&stream));
  check(atb::CreateContext(&context));
  check(context->SetExecuteStream(stream));

  std::vector<float> numbers(kRows * kWidth);
  for (size_t i = 0; i < numbers.size(); i++) numbers[i] = std::sin(static_cast<float>(i));
  atb::Tensor on_host = described(), x = described(), y = described();
  on_host.hostData = numbers.data();
  for (atb::Tensor* tensor : {&x, &y}) check(aclrtMalloc(&tensor->deviceData, x.dataSize, ACL_MEM_MALLOC_HUGE_FIRST));
  check(aclrtMemcpy(x.deviceData, x.dataSize, on_host.hostData, on_host.dataSize, ACL_MEMCPY_HOST_TO_DEVICE));

  std::ostringstream config;
  config << R"({"dump_path": )" << std::quoted(argv[1]) << "}";
  {
    // Closing the session waits for its copies, so it ends before the stream does.
    const tensortap::Session session(nullptr, config.str().c_str());
    const auto model = session.scope("model");
    model.record(TENSORTAP_INPUT, "0", on_host, stream);
    for (int index = 0; index < 3; index++, std::swap(x, y)) {
      atb::VariantPack pack;
      pack.inTensors = {x};
      pack.outTensors = {y};
      layer(session, index, argc > 2 && std::stoi(argv[2]) == index, pack, context);
    }
    model.record(TENSORTAP_OUTPUT, "0", x, stream);
  }

  for (const atb::Tensor& tensor : {x, y}) check(aclrtFree(tensor.deviceData));
  check(atb::DestroyContext(context));
  check(aclrtDestroyStream(stream));
  check(aclrtResetDevice(0));
  check(aclFinalize());
}

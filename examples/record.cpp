// Records a three-layer model through the C++ layer. With a second argument, that layer forgets its activation.
//
//   cargo build --release
//   c++ -std=c++17 examples/record.cpp -Iinclude -Ltarget/release -ltensortap -Wl,-rpath,"$PWD/target/release" -o record
//   ./record dump/golden && ./record dump/target 1 && tensortap compare dump/target dump/golden
#include <cmath>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "tensortap.hpp"

constexpr int64_t kWidth = 64;

std::vector<float> layer(const tensortap::Session& session, int index, const std::vector<float>& x, bool faulty) {
  std::vector<float> weight(kWidth * kWidth), y(kWidth);
  for (size_t i = 0; i < weight.size(); i++) weight[i] = std::sin(static_cast<float>(i * i + index)) / 4;

  const auto scope = session.scope(("layers." + std::to_string(index)).c_str(), "Dense");
  scope.record(TENSORTAP_INPUT, "0", {x.data(), {kWidth}});
  scope.record(TENSORTAP_PARAMETER, "weight", {weight.data(), {kWidth, kWidth}});
  for (int64_t row = 0; row < kWidth; row++) {
    for (int64_t column = 0; column < kWidth; column++) y[row] += weight[row * kWidth + column] * x[column];
    if (!faulty) y[row] = std::tanh(y[row]);
  }
  scope.record(TENSORTAP_OUTPUT, "0", {y.data(), {kWidth}});
  return y;
}

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: record DUMP [FAULTY_LAYER]\n";
    return 2;
  }
  std::ostringstream config;
  config << R"({"dump_path": )" << std::quoted(argv[1]) << "}";
  const tensortap::Session session(nullptr, config.str().c_str());
  const auto model = session.scope("model");
  std::vector<float> x(kWidth, 0.5f);
  for (int index = 0; index < 3; index++) x = layer(session, index, x, argc > 2 && std::stoi(argv[2]) == index);
  model.record(TENSORTAP_OUTPUT, "0", {x.data(), {kWidth}});
}

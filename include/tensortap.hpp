// A header-only C++17 layer over tensortap.h. Nothing here throws once a session is open.
#ifndef TENSORTAP_HPP
#define TENSORTAP_HPP

#include <cstdint>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensortap.h"

namespace tensortap {

/// The dtype of a C++ arithmetic type.
template <typename T>
constexpr tensortap_dtype dtype_of() {
  static_assert(std::is_arithmetic_v<T>, "for other types, such as half floats, pass a tensortap_dtype");
  const tensortap_dtype_code code = std::is_same_v<T, bool>       ? TENSORTAP_BOOL
                                    : std::is_floating_point_v<T> ? TENSORTAP_FLOAT
                                    : std::is_signed_v<T>         ? TENSORTAP_INT
                                                                  : TENSORTAP_UINT;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * sizeof(T)), 1};
}

/// Describes memory, and does not own it. Strides count elements; none means row-major.
class Tensor {
 public:
  Tensor(const void* data, tensortap_dtype dtype, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : data_(data), dtype_(dtype), shape_(std::move(shape)), strides_(std::move(strides)) {}

  template <typename T>
  Tensor(const T* data, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : Tensor(data, dtype_of<T>(), std::move(shape), std::move(strides)) {}

  /// Valid for as long as this object. Strides of the wrong length give a description that is refused.
  tensortap_tensor described(tensortap_device_type device = TENSORTAP_CPU) const {
    const bool consistent = strides_.empty() || strides_.size() == shape_.size();
    const int32_t ndim = consistent ? static_cast<int32_t>(shape_.size()) : -1;
    return {data_, {device, 0}, ndim, dtype_, shape_.data(), strides_.empty() ? nullptr : strides_.data(), 0};
  }

 private:
  const void* data_;
  tensortap_dtype dtype_;
  std::vector<int64_t> shape_, strides_;
};

/// Describes an atb::Tensor, and is valid for as long as that is. It is a template, so ATB's headers are not needed.
/// A tensor that has memory on both sides is read on the device.
template <typename AtbTensor>
tensortap_acl_tensor describe_atb(const AtbTensor& tensor) {
  const auto& shape = tensor.desc.shape;
  const bool on_device = tensor.deviceData != nullptr;
  return {on_device ? tensor.deviceData : tensor.hostData,
          static_cast<size_t>(tensor.dataSize),
          on_device,
          static_cast<int32_t>(tensor.desc.dtype),
          static_cast<int32_t>(tensor.desc.format),
          shape.dimNum <= std::size(shape.dims) ? static_cast<int32_t>(shape.dimNum) : -1,
          shape.dims};
}

/// One call of a layer or an operator. It ends where it goes out of scope, on the thread that began it.
class Scope {
 public:
  Scope(const tensortap_session* session, const char* name, const char* type_name, const char* file, uint32_t line)
      : session_(session), wanted_(tensortap_scope_begin(session, name, type_name, file, line)) {}
  ~Scope() { tensortap_scope_end(session_); }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  /// Whether its tensors are wanted.
  explicit operator bool() const { return wanted_; }

  /// No inner scope may be open. On failure it returns false, and tensortap_last_error says why.
  bool record(tensortap_role role, const char* name, const Tensor& tensor) const {
    const tensortap_tensor described = tensor.described();
    return !wanted_ || tensortap_record(session_, role, name, &described) == TENSORTAP_OK;
  }

  /// For memory on an Ascend device. A copy is put on `stream`, an aclrtStream, and is not waited for.
  bool record_device(tensortap_role role, const char* name, const Tensor& tensor, void* stream) const {
    const tensortap_tensor described = tensor.described(TENSORTAP_ASCEND);
    return !wanted_ || tensortap_record_device(session_, role, name, &described, stream) == TENSORTAP_OK;
  }

  /// For an atb::Tensor, on the host or on the device. `stream` is atb::Context::GetExecuteStream().
  template <typename AtbTensor, typename = decltype(AtbTensor::deviceData)>
  bool record(tensortap_role role, const char* name, const AtbTensor& tensor, void* stream) const {
    const tensortap_acl_tensor described = describe_atb(tensor);
    return !wanted_ || tensortap_record_acl(session_, role, name, &described, stream) == TENSORTAP_OK;
  }

  /// For a VariantPack's inTensors or outTensors, which are named by position.
  template <typename AtbTensors>
  bool record_all(tensortap_role role, const AtbTensors& tensors, void* stream) const {
    bool recorded = true;
    for (size_t index = 0; wanted_ && index < tensors.size(); index++) {
      recorded &= record(role, std::to_string(index).c_str(), tensors[index], stream);
    }
    return recorded;
  }

 private:
  const tensortap_session* session_;
  bool wanted_;
};

class Session {
 public:
  /// Opens and starts a session. Throws std::invalid_argument if the config is wrong.
  explicit Session(const char* config_path, const char* config_json = nullptr)
      : session_(tensortap_open(config_path, config_json), tensortap_close) {
    if (!session_) throw std::invalid_argument(tensortap_last_error());
    tensortap_start(get());
  }

  /// The session that TENSORTAP_CONFIG names. Without one it records nothing.
  Session() : session_(tensortap_default_session(), [](tensortap_session*) {}) {}

  Scope scope(const char* name, const char* type_name = nullptr, const char* file = __builtin_FILE(),
              uint32_t line = __builtin_LINE()) const {
    return Scope(get(), name, type_name, file, line);
  }

  void step() const { tensortap_step(get()); }
  void flush() const { tensortap_flush(get()); }
  tensortap_session* get() const { return session_.get(); }

 private:
  std::unique_ptr<tensortap_session, void (*)(tensortap_session*)> session_;
};

}  // namespace tensortap

#endif  // TENSORTAP_HPP

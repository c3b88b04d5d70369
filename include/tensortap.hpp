// A header-only C++17 layer over tensortap.h. Nothing here throws once a session is open.
#ifndef TENSORTAP_HPP
#define TENSORTAP_HPP

#include <cstdint>
#include <memory>
#include <stdexcept>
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

/// Describes host memory, and does not own it. Strides count elements; none means row-major.
class Tensor {
 public:
  Tensor(const void* data, tensortap_dtype dtype, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : data_(data), dtype_(dtype), shape_(std::move(shape)), strides_(std::move(strides)) {}

  template <typename T>
  Tensor(const T* data, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : Tensor(data, dtype_of<T>(), std::move(shape), std::move(strides)) {}

  /// Valid for as long as this object. Strides of the wrong length give a description that is refused.
  tensortap_tensor described() const {
    const bool consistent = strides_.empty() || strides_.size() == shape_.size();
    const int32_t ndim = consistent ? static_cast<int32_t>(shape_.size()) : -1;
    return {data_, {TENSORTAP_CPU, 0}, ndim, dtype_, shape_.data(), strides_.empty() ? nullptr : strides_.data(), 0};
  }

 private:
  const void* data_;
  tensortap_dtype dtype_;
  std::vector<int64_t> shape_, strides_;
};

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

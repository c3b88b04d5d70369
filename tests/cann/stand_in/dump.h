// What libnnopbase.so imports from libascend_dump.so. With OLD_CANN, the tensors go by another name.
#pragma once
#include <acl/acl.h>

#include <string>
#include <vector>

#ifdef OLD_CANN
#define AdumpDumpTensorV2 AdumpDumpTensor
#endif

namespace Adx {

enum class DumpType : int32_t { OPERATOR = 1, EXCEPTION = 2 };

struct TensorInfoV2 {
  int32_t type;
  size_t size;
  int32_t format, dtype;
  void* address;
  int32_t address_type, placement;
  uint32_t arguments_offset;
  std::vector<int64_t> shape, origin_shape;
};

uint64_t AdumpGetDumpSwitch(DumpType type);
int32_t AdumpDumpTensorV2(const std::string& first, const std::string& second, const std::vector<TensorInfoV2>& tensors,
                          aclrtStream stream);

}  // namespace Adx

// libascend_dump.so: CANN's official dump, delivered to a callback in small chunks from the stream's thread.
#include "dump.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr size_t kChunkBytes = 200, kChunkHead = 4116;

std::atomic<bool> is_initialised, is_on;
std::atomic<int32_t (*)(const void*, int32_t)> callback;
std::atomic<int> files, handovers;

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 128; number >>= 7) bytes += static_cast<char>(number | 128);
  return bytes + static_cast<char>(number);
}
std::string number(int field, uint64_t value) { return varint(field << 3) + varint(value); }
std::string nested(int field, const std::string& bytes) {
  return varint(field << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string file_of(const std::vector<Adx::TensorInfoV2>& tensors) {
  std::string header = nested(1, "2.0"), payload;
  for (const auto& tensor : tensors) {
    std::string dims;
    for (const int64_t length : tensor.shape) dims += varint(length);
    const int dtype = tensor.dtype == ACL_FLOAT ? 1 : tensor.dtype == ACL_INT32 ? 7 : 28;
    const std::string common = number(1, dtype) + number(2, tensor.format) + nested(3, nested(1, dims));
    header +=
        tensor.type == 0 ? nested(4, common + number(5, tensor.size)) : nested(3, common + number(6, tensor.size));
    const size_t readable = std::min(tensor.size, stand_in_bytes_left(tensor.address));
    payload.append(static_cast<char*>(stand_in_behind(tensor.address, readable)), readable);
    payload.append(tensor.size - readable, '\0');
  }
  const uint64_t length = header.size() + (std::getenv("STAND_IN_LYING_HEADER") ? 1ull << 60 : 0);
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + payload;
}

void deliver(const std::string& name, const std::string& file) {
  for (size_t start = 0; start < file.size(); start += kChunkBytes) {
    const std::string part = file.substr(start, kChunkBytes);
    const uint32_t length_and_last[] = {static_cast<uint32_t>(part.size()), start + kChunkBytes >= file.size()};
    const int64_t append = -1;
    std::vector<char> chunk(kChunkHead + part.size());
    std::strcpy(chunk.data(), name.c_str());
    std::memcpy(&chunk[4096], length_and_last, 8);
    std::memcpy(&chunk[4104], &append, 8);
    std::memcpy(&chunk[kChunkHead], part.data(), part.size());
    if (const auto receive = callback.load()) receive(chunk.data(), static_cast<int32_t>(chunk.size()));
  }
}

bool has_own_dump() { return std::getenv("STAND_IN_OWN_DUMP"); }

}  // namespace

uint64_t Adx::AdumpGetDumpSwitch(DumpType type) {
  return type == DumpType::OPERATOR ? is_on || has_own_dump() : type == DumpType::EXCEPTION ? 7 : 0;
}

int32_t Adx::AdumpDumpTensorV2(const std::string& first, const std::string& second,
                               const std::vector<TensorInfoV2>& tensors, aclrtStream stream) {
  handovers++;
  const std::string name = "/a.folder/" + first + "." + second + "." + std::to_string(files++) + ".2.1700000000";
  if (is_on) stand_in_launch(stream, [=] { deliver(name, file_of(tensors)); });
  return 0;
}

extern "C" {
int stand_in_handovers() { return handovers; }

aclError aclmdlInitDump() {
  Adx::AdumpGetDumpSwitch(Adx::DumpType::OPERATOR);
  return !stand_in_is_initialised() || has_own_dump() || is_initialised.exchange(true) ? 100002 : 0;
}

aclError aclmdlSetDump(const char* path) {
  char text[4096] = {};
  if (FILE* file = std::fopen(path, "r")) std::fread(text, 1, sizeof text - 1, file), std::fclose(file);
  is_on = is_initialised && std::strstr(text, R"("dump_op_switch":"on")");
  return is_on ? 0 : 100044;
}

aclError aclmdlFinalizeDump() { return is_initialised = is_on = false, 0; }
aclError acldumpRegCallback(int32_t (*receive)(const void*, int32_t), int32_t flag) { return callback = receive, flag; }
void acldumpUnregCallback() { callback = nullptr; }
}

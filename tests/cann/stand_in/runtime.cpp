// libascendcl.so. Streams run later, on threads of their own. Device addresses fault when the host touches them.
// Whatever would corrupt or hang a real program aborts this one.
#include <acl/acl.h>
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace {

constexpr aclError kNoContext = 107002, kNotSupported = 207000, kNoMemory = 207001, kDeviceFault = 507011;
constexpr size_t kMaxEvents = 1024;

struct Context {
  bool is_alive;
};
struct Task {
  void (*run)(void*);
  void* argument;
};
struct Stream {
  Context* context;
  std::deque<Task> tasks;
  size_t launched = 0, done = 0;
  bool is_capturing = false;
};
struct Event {
  Context* context;
  Stream* stream;
  size_t after;
};
struct Allocation {
  size_t bytes;
  char* behind;
};
using Allocations = std::map<const char*, Allocation>;
using Lock = std::unique_lock<std::mutex>;

// Never destroyed, as streams run on while the program exits.
struct Device {
  std::mutex mutex;
  std::condition_variable changed;
  Allocations memory, pinned;
  std::deque<Stream> streams;
  Context contexts[2] = {};
  size_t events = 0, copied = 0, pinned_bytes = 0, captured = 0;
  bool is_held = false, is_initialised = false;
  std::atomic<bool> is_unloaded = false;
  void (*on_state)(int32_t, int, void*) = nullptr;
}& device = *new Device;

thread_local Context* current = nullptr;

struct Unloading {
  ~Unloading() { device.is_unloaded = true; }
} unloading;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "stand-in: %s\n", what);
  std::abort();
}

bool has_context() { return current && current->is_alive; }

Allocations::value_type* holding(Allocations& allocations, const void* address, size_t bytes) {
  const auto* start = static_cast<const char*>(address);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return nullptr;
  auto& found = *--after;
  return start + bytes <= found.first + found.second.bytes ? &found : nullptr;
}

void serve(Stream* stream) {
  for (Lock lock(device.mutex);; stream->done++, device.changed.notify_all()) {
    device.changed.wait(lock, [&] { return !stream->tasks.empty() && !device.is_held; });
    const Task task = stream->tasks.front();
    stream->tasks.pop_front();
    lock.unlock();
    task.run(task.argument);
    lock.lock();
  }
}

void wait_for(Lock& lock, Stream* stream, size_t tasks) {
  device.changed.wait(lock, [&] { return stream->done >= tasks; });
}

}  // namespace

extern "C" {

void stand_in_launch(aclrtStream handle, void (*kernel)(void*), void* argument) {
  const Lock lock(device.mutex);
  auto* stream = static_cast<Stream*>(handle);
  require(current == stream->context, "a launch on a stream of another context");
  if (stream->is_capturing) return void(device.captured++);
  stream->tasks.push_back({kernel, argument});
  stream->launched++;
  device.changed.notify_all();
}

void* stand_in_behind(const void* address, size_t bytes) {
  const Lock lock(device.mutex);
  const auto* found = holding(device.memory, address, bytes);
  require(found, "an access outside any device allocation");
  return found->second.behind + (static_cast<const char*>(address) - found->first);
}

size_t stand_in_bytes_left(const void* address) {
  const Lock lock(device.mutex);
  const auto* found = holding(device.memory, address, 1);
  return found ? found->first + found->second.bytes - static_cast<const char*>(address) : 0;
}

void stand_in_hold(bool held) {
  const Lock lock(device.mutex);
  device.is_held = held;
  device.changed.notify_all();
}

bool stand_in_is_initialised() { return device.is_initialised; }

size_t stand_in_count(const char* what) {
  const Lock lock(device.mutex);
  return !std::strcmp(what, "copied")   ? device.copied
         : !std::strcmp(what, "pinned") ? device.pinned_bytes
                                        : device.captured;
}

aclError aclInit(const char*) { return device.is_initialised = true, 0; }
aclError aclFinalize() { return device.is_initialised = false, 0; }
aclError aclrtSetDevice(int32_t index) { return (current = &device.contexts[index])->is_alive = true, 0; }
aclError aclrtGetCurrentContext(aclrtContext* context) { return *context = current, has_context() ? 0 : kNoContext; }
aclError aclrtSetCurrentContext(aclrtContext context) {
  current = static_cast<Context*>(context);
  return has_context() ? 0 : kNoContext;
}

aclError aclrtRegDeviceStateCallback(const char*, void (*callback)(int32_t, int, void*), void*) {
  return device.on_state = callback, 0;
}

aclError aclrtResetDevice(int32_t index) {
  if (device.on_state) device.on_state(index, 2, nullptr);
  const Lock lock(device.mutex);
  require(device.events == 0, "a reset while events are in use");
  return device.contexts[index].is_alive = false, 0;
}

aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy) {
  const Lock lock(device.mutex);
  *memory = mmap(nullptr, bytes + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  device.memory[static_cast<char*>(*memory)] = {bytes, static_cast<char*>(std::calloc(bytes, 1))};
  return 0;
}

aclError aclrtFree(void* memory) {
  const Lock lock(device.mutex);
  std::free(device.memory.at(static_cast<char*>(memory)).behind);
  return device.memory.erase(static_cast<char*>(memory)), 0;
}

aclError aclrtMallocHost(void** memory, size_t bytes) {
  const Lock lock(device.mutex);
  if (!has_context()) return kNoContext;
  if (std::getenv("STAND_IN_NO_PINNED_MEMORY")) return kNoMemory;
  *memory = std::malloc(bytes);
  device.pinned[static_cast<char*>(*memory)] = {bytes, nullptr};
  return device.pinned_bytes += bytes, 0;
}

aclError aclrtMemGetAddressRange(void* address, void** start, size_t* bytes) {
  const Lock lock(device.mutex);
  const auto* found = holding(device.memory, address, 1);
  if (!found || std::getenv("STAND_IN_NO_ADDRESS_RANGE")) return kNotSupported;
  return *start = const_cast<char*>(found->first), *bytes = found->second.bytes, 0;
}

aclError aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  const bool upward = kind == ACL_MEMCPY_HOST_TO_DEVICE;
  return std::memcpy(upward ? stand_in_behind(to, bytes) : to, upward ? from : stand_in_behind(from, bytes), bytes), 0;
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  {
    const Lock lock(device.mutex);
    require(kind == ACL_MEMCPY_DEVICE_TO_HOST && bytes <= room, "a wrong copy");
    require(holding(device.pinned, to, room), "an asynchronous copy into memory that is not pinned");
    device.copied += bytes;
  }
  stand_in_launch(stream, [=] { aclrtMemcpy(to, room, from, bytes, kind); });
  return 0;
}

aclError aclrtCreateStream(aclrtStream* handle) {
  const Lock lock(device.mutex);
  Stream* stream = &device.streams.emplace_back();
  stream->context = current;
  std::thread(serve, stream).detach();
  return *handle = stream, 0;
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
  Lock lock(device.mutex);
  auto* stream = static_cast<Stream*>(handle);
  require(!stream->is_capturing, "a wait for a stream that is being captured");
  return wait_for(lock, stream, stream->launched), 0;
}

aclError aclrtDestroyStream(aclrtStream stream) { return aclrtSynchronizeStream(stream); }

aclError aclrtSynchronizeDevice() {
  Lock lock(device.mutex);
  if (!has_context()) return kNoContext;
  for (Stream& stream : device.streams) wait_for(lock, &stream, stream.launched);
  return 0;
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  const Lock lock(device.mutex);
  require(++device.events <= kMaxEvents, "too many events");
  return *event = new Event{current, nullptr, 0}, 0;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream) {
  const Lock lock(device.mutex);
  auto* event = static_cast<Event*>(handle);
  event->stream = static_cast<Stream*>(stream);
  event->after = event->stream->launched;
  return device.captured += event->stream->is_capturing, 0;
}

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
  Lock lock(device.mutex);
  const auto* event = static_cast<Event*>(handle);
  require(current == event->context, "a wait for an event of another context");
  require(!device.is_unloaded, "a call after the runtime's destructors");
  wait_for(lock, event->stream, event->after);
  return std::getenv("STAND_IN_DEVICE_FAULT") ? kDeviceFault : 0;
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  const Lock lock(device.mutex);
  return delete static_cast<Event*>(event), device.events--, 0;
}

aclError aclmdlRICaptureBegin(aclrtStream stream, int) { return static_cast<Stream*>(stream)->is_capturing = true, 0; }
aclError aclmdlRICaptureEnd(aclrtStream stream, void**) {
  return static_cast<Stream*>(stream)->is_capturing = false, 0;
}
aclError aclmdlRICaptureGetInfo(aclrtStream stream, int* status, void**) {
  return *status = static_cast<Stream*>(stream)->is_capturing, 0;
}
}

// Programs that use CANN, and find tensortap only if it is preloaded. The first argument picks one.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "framework.h"
#include "tensortap.h"

#pragma weak tensortap_default_session
#pragma weak tensortap_flush
#pragma weak tensortap_last_error
#pragma weak tensortap_open
#pragma weak tensortap_record
#pragma weak tensortap_record_acl
#pragma weak tensortap_record_device
#pragma weak tensortap_scope_begin
#pragma weak tensortap_scope_end
#pragma weak tensortap_start
#pragma weak tensortap_step

namespace {

tensortap_session* session() { return tensortap_default_session(); }
void hold(bool held) { cann<void>("stand_in_hold", held); }
size_t count(const char* what) { return cann<size_t>("stand_in_count", what); }
int number_from(const char* variable, int otherwise) {
  return std::getenv(variable) ? std::atoi(std::getenv(variable)) : otherwise;
}

void model() {
  npu_forward(number_from("FAULTY_LAYER", -1));
  const double result = npu_result();
  const auto other_switch = cann<uint64_t>("_ZN3Adx18AdumpGetDumpSwitchENS_8DumpTypeE", 2);
  std::printf("%.9g %d %zu %zu %lu\n", result, cann("stand_in_handovers"), count("copied"), count("pinned"),
              other_switch);
  cann("aclrtDestroyStream", stream());
  cann("aclrtResetDevice", 0);
  cann("aclFinalize");
}

// All is launched before the device runs anything, so a guest that waited for it would hang.
void held() {
  hold(true);
  npu_forward(-1);
  npu_drain_queue();
  hold(false);
}

void steps() {
  for (int step = 0; step < 3; step++) {
    npu_forward(-1);
    if (number_from("TASK_QUEUE_ENABLE", 0) == 2) npu_drain_queue();
    tensortap_step(session());
  }
  npu_synchronize();
}

void both_routes() {
  npu_forward(-1);
  tensortap_start(tensortap_open(nullptr, R"({"dump_path": "second", "level": "L2", "task": "tensor",
                                              "cann_route": "callback"})"));
  npu_forward(-1);
  npu_synchronize();
}

void views() {
  const aclTensor base = counting({4, 4}), out = counting({4, 4});
  run("aclnnCopy", {view(base, {4}, {1}, 12)}, view(out, {4}, {4}, 3));
  run("aclnnCopy", {view(base, {4, 4}, {1, 4}, 0)}, out);
  run("aclnnCopy", {base}, out);
  run("aclnnCopy", {view(base, {4, 4}, {0, 1}, 8)}, out);
  run("aclnnCat", {view(base, {2}, {1}, 14), view(base, {2}, {4}, 1)}, view(out, {4}, {1}, 0));
  run("aclnnArange", {}, view(out, {3}, {2}, 1));
  run("aclnnCopy", {view(base, {}, {}, 15)}, view(out, {}, {}, 0));
  run("aclnnCopy", {counting({0, 3})}, counting({0, 3}));
  npu_synchronize();
}

void odd_storage() {
  aclTensor blocked = counting({16, 32}), packed = counting({4});
  blocked.format = ACL_FORMAT_FRACTAL_NZ, blocked.storage_dims = {2, 1, 16, 16};
  packed.dtype = ACL_INT4, packed.dims = packed.storage_dims = {32};
  run("aclnnNothing", {blocked, packed, view(counting({4}), {8}, {1}, 0)}, counting({1}));
}

void stand_alone() { run("aclnnCustomCopy", {view(counting({16}), {4}, {1}, 10)}, counting({4})); }

aclOpExecutor* plan_copy(aclTensor& in, aclTensor& out) {
  aclOpExecutor* executor;
  const aclTensorList inputs{{&in}};
  cann("aclnnCopyGetWorkspaceSize", &inputs, &out, &executor);
  return executor;
}

void launch_copy(aclOpExecutor* executor) { cann("aclnnCopy", nullptr, uint64_t{0}, executor, stream()); }

// As ATB does: planned once without addresses, and run many times.
void repeated() {
  aclTensor in = view(counting({4}), {2}, {2}, 1), out = counting({2});
  in.storage = nullptr;
  aclOpExecutor* executor = plan_copy(in, out);
  cann("aclSetAclOpExecutorRepeatable", executor);
  for (const float scale : {1, 10}) {
    cann("aclSetTensorAddr", executor, size_t{0}, &in, counting({4}, scale).storage);
    launch_copy(executor);
  }
  cann("aclDestroyAclOpExecutor", executor);
}

void abandoned() {
  aclTensor base = counting({2, 2}), turned = view(base, {2, 2}, {1, 2}, 0), out = counting({2, 2});
  cann("aclDestroyAclOpExecutor", plan_copy(turned, out));
  run("aclnnTanh", {base}, out);
  run("aclnnCopy", {base}, out);
  aclTensor larger = view(base, {64}, {1}, 0);
  larger.storage_dims = {64};
  cann("aclDestroyAclOpExecutor", plan_copy(larger, out));
  run("aclnnCopy", {base}, out);
}

void planned_earlier() {
  aclTensor in = counting({2}), out = counting({2});
  aclOpExecutor* executor = plan_copy(in, out);
  tensortap_step(session());
  launch_copy(executor);
  run("aclnnTanh", {in}, out);
}

void large() {
  const aclTensor base = counting({300, 200}), out = counting({1});
  for (int turn = 0; turn < 8; turn++) run("aclnnNothing", {view(base, {200, 300 - turn}, {1, 200}, 200 * turn)}, out);
  std::printf("%zu\n", count("pinned"));
}

// For the benchmark: operators that compute nothing, on a tensor of ROWS x 1024 floats.
void traffic() {
  const aclTensor x = counting({number_from("ROWS", 1), 1024}), out = counting({1});
  for (int call = number_from("CALLS", 1); call > 0; call--) run("aclnnNothing", {x}, out);
  npu_synchronize();
}

void graph() {
  const aclTensor x = counting({4}), y = counting({4});
  cann("aclmdlRICaptureBegin", stream(), 0);
  run("aclnnTanh", {x}, y);
  cann("aclmdlRICaptureEnd", stream(), nullptr);
  run("aclnnCopy", {x}, y);
  std::printf("%zu\n", count("captured"));
}

void two_devices() {
  std::thread other([] { npu_init(1), npu_forward(-1); });
  npu_forward(-1);
  other.join();
}

void hung() {
  hold(true);
  for (int pass = 0; pass < 20; pass++) npu_forward(-1);
  tensortap_step(session());
  std::puts("went on");
}

void by_hand() {
  const aclTensor x = counting({2, 3});
  float on_host[] = {7};
  const int64_t one = 1, too_many = 7, shape[] = {3, 2}, strides[] = {1, 3};
  const tensortap_tensor device{x.storage, {TENSORTAP_ASCEND, 0}, 2, {TENSORTAP_FLOAT, 32, 1}, shape, strides, 0};
  const tensortap_tensor host{on_host, {TENSORTAP_CPU, 0}, 1, device.dtype, &one, nullptr, 0};
  const tensortap_tensor overrun{x.storage, device.device, 1, device.dtype, &too_many, nullptr, 0};
  const tensortap_acl_tensor too_small{on_host, sizeof on_host, false, ACL_FLOAT, ACL_FORMAT_ND, 1, &too_many};
  hold(true);
  tensortap_scope_begin(session(), "layer", nullptr, nullptr, 0);
  tensortap_record_device(session(), TENSORTAP_INPUT, "device", &device, stream());
  tensortap_record(session(), TENSORTAP_INPUT, "host", &host);
  on_host[0] = 8;
  run("aclnnInplaceAdd", {x, x}, x);
  tensortap_record_device(session(), TENSORTAP_OUTPUT, "device", &device, stream());
  tensortap_scope_end(session());
  tensortap_record_device(session(), TENSORTAP_OUTPUT, "after", &host, stream());
  if (tensortap_record(session(), TENSORTAP_OUTPUT, "a", &device)) std::puts(tensortap_last_error());
  if (tensortap_record_device(session(), TENSORTAP_OUTPUT, "b", &overrun, stream())) std::puts(tensortap_last_error());
  if (tensortap_record_acl(session(), TENSORTAP_OUTPUT, "c", &too_small, stream())) std::puts(tensortap_last_error());
  hold(false);
}

// One copy is under way and all threads are idle: AddressSanitizer's allocator does not survive a fork while in use.
void forks() {
  const tensortap_tensor x{
      counting({1}).storage, {TENSORTAP_ASCEND, 0}, 0, {TENSORTAP_FLOAT, 32, 1}, nullptr, nullptr, 0};
  npu_forward(-1);
  tensortap_scope_begin(session(), "fork", nullptr, nullptr, 0);
  tensortap_flush(session());
  hold(true);
  tensortap_record_device(session(), TENSORTAP_INPUT, "x", &x, stream());
  if (fork() == 0) std::exit(3);
  int status;
  wait(&status);
  std::printf("%d\n", WEXITSTATUS(status));
  hold(false);
  tensortap_scope_end(session());
  npu_forward(-1);
}

void execs() {
  npu_forward(-1);
  tensortap_flush(session());
  npu_forward(-1);
  execlp("echo", "echo", "replaced", nullptr);
}

void exits_elsewhere() {
  npu_forward(-1);
  std::thread([] { std::exit(4); }).detach();
  const aclTensor x = counting({4});
  for (;;) run("aclnnNothing", {x}, x);
}

void is_killed() {
  npu_forward(-1);
  tensortap_flush(session());
  hold(true);
  npu_forward(-1);
  raise(SIGTERM);
}

void exits_in_handler() {
  signal(SIGTERM, [](int) { std::exit(5); });
  npu_forward(-1);
  raise(SIGTERM);
}

}  // namespace

// Stand-in devices, streams and graphs live as long as the process.
extern "C" const char* __asan_default_options() { return "detect_leaks=0:handle_segv=0"; }

int main(int, char** argv) {
  const struct {
    const char* name;
    void (*run)();
  } programs[] = {
      {"model", model},
      {"held", held},
      {"steps", steps},
      {"both_routes", both_routes},
      {"views", views},
      {"odd_storage", odd_storage},
      {"stand_alone", stand_alone},
      {"repeated", repeated},
      {"abandoned", abandoned},
      {"planned_earlier", planned_earlier},
      {"large", large},
      {"traffic", traffic},
      {"graph", graph},
      {"two_devices", two_devices},
      {"hung", hung},
      {"by_hand", by_hand},
      {"forks", forks},
      {"execs", execs},
      {"exits_elsewhere", exits_elsewhere},
      {"is_killed", is_killed},
      {"is_killed_at_once", [] { npu_forward(-1), raise(SIGKILL); }},
      {"exits_in_handler", exits_in_handler},
      {"idle", [] {}},
      {"only_steps", [] { tensortap_step(session()); }},
      {"touches_device", [] { std::printf("%f", *static_cast<float*>(counting({1}).storage)); }},
  };
  npu_init(0);
  for (const auto& program : programs) {
    if (!std::strcmp(argv[1], program.name)) return program.run(), 0;
  }
  return 2;
}

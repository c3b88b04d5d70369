// The stand-in for libatb: operations, graphs of them, and their calls to the probe.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace atb {
enum DType { FLOAT = 0, FLOAT16 = 1, INT8 = 2, INT32 = 3, INT64 = 9 };
enum Format { ND = 2, FRACTAL_NZ = 29 };
using Dims = std::vector<int64_t>;
using Names = std::vector<std::string>;

struct Tensor {
    int dtype = FLOAT16, format = ND;
    Dims dims;
    std::vector<uint8_t> bytes;
    bool copyFails = false;

    // Fills it with what looks like stale memory.
    void allocate(int newDtype, const Dims &newDims);
    int64_t count() const;
};

struct Pack {
    std::vector<Tensor *> in, out;
};

struct Runtime {
    // CANN's version times ten: 80, 83 and 91 differ in their calls.
    int version = 83;
    int device = 0;
    void (*afterLaunch)() = nullptr;
    // Tensors copied from the device for the probe.
    std::atomic<long> copies{0};
};
extern Runtime runtime;

class Operation {
public:
    using Function = void (*)(Pack &);

    // A built-in operation. `infer` allocates its outputs, and `launch` is its one kernel.
    Operation(std::string name, std::string param, Names in, Names out, std::string kernel, Function infer,
              Function launch);
    // A graph.
    Operation(std::string name, Names in, Names out);

    // Adds a node to a graph. A name that is new makes an internal tensor.
    Operation &add(const Operation &child, const Names &in, const Names &out);
    void setup(const Pack &tensors);
    void execute();

    std::string name;

private:
    void number(const Dims &newIds, bool isTop);
    std::string fullName() const;
    std::string graphJson(bool isTop) const;
    void setupRunner(const Pack &tensors, const std::string &newFolder);
    void executeRunner();
    void launchKernel();
    bool gate() const;
    void store(const std::string &phaseFolder, bool withNames) const;

    std::string param, kernel, folder;
    Names tensorNames;
    size_t inCount, outCount;
    Function infer = nullptr, launch = nullptr;
    std::vector<Operation> nodes;
    std::vector<Tensor> internals;
    Dims ids, inIds, outIds;
    Pack pack;
    bool saves = false, savesKernel = false, hasKernelGraph = false;
    uint64_t setups = 0, executions = 0;
};

std::string join(const Dims &numbers, const char *separator);
}  // namespace atb

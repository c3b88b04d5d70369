#include "operation.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "probe.h"

namespace atb {
using std::string;
using std::to_string;

Runtime runtime;
static std::atomic<int64_t> nextId{0};

string join(const Dims &numbers, const char *separator) {
    string text;
    for (int64_t number : numbers) text += (text.empty() ? "" : separator) + to_string(number);
    return text;
}

static bool inSpecificDir(const string &folder) {
    return runtime.version < 83 || Probe::IsSaveTensorInSpecificDir(folder);
}

int64_t Tensor::count() const {
    int64_t product = 1;
    for (int64_t length : dims) product *= length;
    return product;
}

void Tensor::allocate(int newDtype, const Dims &newDims) {
    dtype = newDtype;
    dims = newDims;
    bytes.assign(count() * (dtype == INT8 ? 1 : dtype == FLOAT16 ? 2 : dtype == INT64 ? 8 : 4), 0x5a);
}

Operation::Operation(string name, string param, Names in, Names out, string kernel, Function infer, Function launch)
    : Operation(name, in, out) {
    this->param = param;
    this->kernel = kernel;
    this->infer = infer;
    this->launch = launch;
}

Operation::Operation(string name, Names in, Names out)
    : name(name), tensorNames(in), inCount(in.size()), outCount(out.size()) {
    for (const string &output : out) tensorNames.push_back(output);
}

Operation &Operation::add(const Operation &child, const Names &in, const Names &out) {
    auto idOf = [&](const string &tensor) {
        size_t id = 0;
        while (id < tensorNames.size() && tensorNames[id] != tensor) id++;
        if (id == tensorNames.size()) tensorNames.push_back(tensor);
        return id;
    };
    if (in.size() != child.inCount || out.size() != child.outCount) abort();
    nodes.push_back(child);
    for (const string &tensor : in) nodes.back().inIds.push_back(idOf(tensor));
    for (const string &tensor : out) nodes.back().outIds.push_back(idOf(tensor));
    internals.resize(tensorNames.size() - inCount - outCount);
    return *this;
}

string Operation::fullName() const { return name + "_" + join(ids, "_"); }

void Operation::number(const Dims &newIds, bool isTop) {
    ids = newIds;
    for (size_t index = 0; index < nodes.size(); index++) {
        Dims childIds = ids;
        childIds.push_back(index);
        nodes[index].number(childIds, false);
    }
    if (!isTop) saves = Probe::IsTensorNeedSave(ids, name);
}

string Operation::graphJson(bool isTop) const {
    string json = "{\"opName\":\"" + fullName() + "\",\"opType\":\"" + name + "\",\"param\":";
    json += !launch ? "\"\"" : param.empty() ? "null" : param;
    json += ",\"inTensorNum\":" + to_string(inCount) + ",\"outTensorNum\":" + to_string(outCount);
    if (!isTop) json += ",\"inTensorIds\":[" + join(inIds, ",") + "],\"outTensorIds\":[" + join(outIds, ",") + "]";
    if (launch) return json + "}";
    json += ",\"internalTensorNum\":" + to_string(internals.size()) + ",\"nodes\":[";
    for (const Operation &node : nodes) json += (&node == &nodes[0] ? "" : ",") + node.graphJson(false);
    return json + "]}";
}

void Operation::setup(const Pack &tensors) {
    if (ids.empty()) {
        number({nextId++}, true);
        if (Probe::ReportOperationGraphEnable()) Probe::ReportOperationGraph(fullName(), graphJson(true));
    }
    saves = Probe::IsTensorNeedSave(ids, name);
    string process = to_string(runtime.device) + "_" + to_string(getpid());
    string path = process + "/" + to_string(setups) + "/" + to_string(ids[0]) + "_" + name;
    setupRunner(tensors, Probe::IsSaveTensorDesc() ? path : name);

    std::vector<const Operation *> pending{this};
    while (!pending.empty()) {
        const Operation &next = *pending.back();
        pending.pop_back();
        for (size_t index = next.nodes.size(); index-- > 0;) pending.push_back(&next.nodes[index]);
        string kernelFolder = next.folder + "/0_" + next.kernel;
        if (next.savesKernel && Probe::IsExecuteCountInRange(next.executions) && Probe::IsSaveTiling() &&
            inSpecificDir(kernelFolder)) {
            const Dims &tiling = next.pack.in[0]->dims;
            Probe::SaveTiling(reinterpret_cast<const uint8_t *>(tiling.data()), tiling.size() * sizeof(int64_t),
                              kernelFolder + "/kernel_tilingdata.bin");
        }
    }
    setups++;
    if (Probe::ReportOperationStatisticEnable()) {
        Probe::ReportOperationSetupStatistic(setups, fullName(), "totalTime:12, runnerCreateTime:3");
    }
}

void Operation::setupRunner(const Pack &tensors, const string &newFolder) {
    pack = tensors;
    folder = newFolder;
    std::vector<Tensor *> all = pack.in;
    for (Tensor *output : pack.out) all.push_back(output);
    for (Tensor &internal : internals) all.push_back(&internal);
    for (size_t index = 0; index < nodes.size(); index++) {
        Operation &node = nodes[index];
        Pack own;
        for (int64_t id : node.inIds) own.in.push_back(all[id]);
        for (int64_t id : node.outIds) own.out.push_back(all[id]);
        node.setupRunner(own, folder + "/" + to_string(index) + "_" + node.name);
    }
    if (launch) {
        infer(pack);
        if (!hasKernelGraph) {
            Dims kernelIds = ids;
            kernelIds.push_back(0);
            savesKernel = Probe::IsTensorNeedSave(kernelIds, name);
            hasKernelGraph = true;
        }
        Probe::IsSaveTiling();
    }
    if (runtime.version >= 83) Probe::UpdateConfig();
}

void Operation::execute() {
    executeRunner();
    if (runtime.version == 80 && Probe::ReportOperationStatisticEnable()) {
        Probe::ReportOperationExecuteStatistic(executions, fullName(), "totalTime:9");
    }
}

bool Operation::gate() const { return Probe::IsExecuteCountInRange(executions) && saves && inSpecificDir(folder); }

void Operation::executeRunner() {
    bool withNames = launch && runtime.version >= 91;
    if (gate() && Probe::IsSaveTensorBefore()) store(folder + "/before", withNames);
    for (Operation &node : nodes) node.executeRunner();
    if (launch) launchKernel();
    if (gate() && Probe::IsSaveTensorAfter()) store(folder + "/after", withNames);
    if (gate() && Probe::IsSaveParam() && !param.empty()) Probe::SaveParam(param, folder + "/op_param.json");
    if (Probe::ReportOperationIOTensorEnable() && launch) {
        Probe::ReportOperationIOTensor(executions, fullName(), param.empty() ? "{}" : param, {}, {});
    }
    executions++;
}

void Operation::launchKernel() {
    string own = folder + "/0_" + kernel;
    auto isInRange = [&] { return savesKernel && Probe::IsExecuteCountInRange(executions); };
    if (isInRange() && Probe::IsSaveTensorBefore() && inSpecificDir(own)) store(own + "/before", false);
    launch(pack);
    if (runtime.afterLaunch) runtime.afterLaunch();
    Probe::IsOverflowCheck();
    if (Probe::ReportKernelIOTensorEnable()) Probe::ReportKernelIOTensor(executions, kernel, "{}", {}, {});
    if (isInRange() && Probe::IsSaveTensorAfter() && inSpecificDir(own)) store(own + "/after", false);
}

void Operation::store(const string &phaseFolder, bool withNames) const {
    // Without the synchronisation, the copy races with the device.
    bool isSynchronised = Probe::IsSaveTensorData();
    for (size_t slot = 0; slot < inCount + outCount; slot++) {
        bool isInput = slot < inCount;
        const Tensor &tensor = isInput ? *pack.in[slot] : *pack.out[slot - inCount];
        if (tensor.copyFails) continue;
        size_t size = tensor.bytes.size();
        void *host = size ? malloc(size) : nullptr;
        if (host) isSynchronised ? memcpy(host, tensor.bytes.data(), size) : memset(host, 0x5a, size);
        runtime.copies++;
        string file = isInput ? "/intensor" + to_string(slot) : "/outtensor" + to_string(slot - inCount);
        Probe::SaveTensor(to_string(tensor.format), to_string(tensor.dtype), join(tensor.dims, ","), host, size,
                          phaseFolder + file + (withNames ? "_" + tensorNames[slot] : "") + ".bin");
        // A probe that kept the pointer would now record these bytes.
        if (host) explicit_bzero(host, size);
        free(host);
    }
}
}  // namespace atb

// The functions that ATB and MindIE's model library call, and that a preloaded library replaces.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace atb {
struct Probe {
    struct Tensor {
        std::string dtype, format, shape, path;
    };
    using Text = const std::string &;
    using Tensors = const std::vector<Tensor> &;

    static void UpdateConfig();
    static bool IsTensorNeedSave(const std::vector<int64_t> &ids, Text type);
    static bool IsExecuteCountInRange(uint64_t count);
    static bool IsSaveTensorInSpecificDir(Text folder);
    static bool IsSaveTensorData();
    static bool IsSaveTensorDesc();
    static bool IsSaveTensorBefore();
    static bool IsSaveTensorAfter();
    static void SaveTensor(Text format, Text dtype, Text dims, const void *data, uint64_t size, Text path);
    static bool IsSaveTiling();
    static void SaveTiling(const uint8_t *data, uint64_t size, Text path);
    static bool IsSaveParam();
    static void SaveParam(Text json, Text path);
    static bool ReportOperationGraphEnable();
    static void ReportOperationGraph(Text name, Text json);
    static bool ReportOperationStatisticEnable();
    static void ReportOperationSetupStatistic(size_t count, Text name, Text statistics);
    static void ReportOperationExecuteStatistic(size_t count, Text name, Text statistics);
    static bool ReportOperationIOTensorEnable();
    static void ReportOperationIOTensor(size_t count, Text name, Text param, Tensors in, Tensors out);
    static bool ReportKernelIOTensorEnable();
    static void ReportKernelIOTensor(size_t count, Text name, Text param, Tensors in, Tensors out);
    static bool IsOverflowCheck();
    static bool IsOverflowStop();
    static void ReportOverflowKernel(Text path);
    static bool IsSaveChild();
    static bool IsSaveIntensor();
    static bool IsSaveOuttensor();
};
}  // namespace atb

namespace atb_speed {
struct SpeedProbe {
    static bool IsReportModelTopoInfo(const std::string &name);
    static void ReportModelTopoInfo(const std::string &name, const std::string &json);
};
}  // namespace atb_speed

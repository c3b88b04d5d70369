// What answers when nothing is preloaded.
#include "probe.h"

namespace atb {
void Probe::UpdateConfig() {}
bool Probe::IsTensorNeedSave(const std::vector<int64_t> &, Text) { return false; }
bool Probe::IsExecuteCountInRange(uint64_t) { return false; }
bool Probe::IsSaveTensorInSpecificDir(Text) { return true; }
bool Probe::IsSaveTensorData() { return false; }
bool Probe::IsSaveTensorDesc() { return false; }
bool Probe::IsSaveTensorBefore() { return false; }
bool Probe::IsSaveTensorAfter() { return false; }
void Probe::SaveTensor(Text, Text, Text, const void *, uint64_t, Text) {}
bool Probe::IsSaveTiling() { return false; }
void Probe::SaveTiling(const uint8_t *, uint64_t, Text) {}
bool Probe::IsSaveParam() { return false; }
void Probe::SaveParam(Text, Text) {}
bool Probe::ReportOperationGraphEnable() { return false; }
void Probe::ReportOperationGraph(Text, Text) {}
bool Probe::ReportOperationStatisticEnable() { return false; }
void Probe::ReportOperationSetupStatistic(size_t, Text, Text) {}
void Probe::ReportOperationExecuteStatistic(size_t, Text, Text) {}
bool Probe::ReportOperationIOTensorEnable() { return false; }
void Probe::ReportOperationIOTensor(size_t, Text, Text, Tensors, Tensors) {}
bool Probe::ReportKernelIOTensorEnable() { return false; }
void Probe::ReportKernelIOTensor(size_t, Text, Text, Tensors, Tensors) {}
bool Probe::IsOverflowCheck() { return false; }
bool Probe::IsOverflowStop() { return false; }
void Probe::ReportOverflowKernel(Text) {}
bool Probe::IsSaveChild() { return false; }
bool Probe::IsSaveIntensor() { return false; }
bool Probe::IsSaveOuttensor() { return false; }
}  // namespace atb

bool atb_speed::SpeedProbe::IsReportModelTopoInfo(const std::string &) { return false; }
void atb_speed::SpeedProbe::ReportModelTopoInfo(const std::string &, const std::string &) {}

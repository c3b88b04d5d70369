// serving FOLDER hands the probe 10,000 tokens of one small operation, whose dump is in FOLDER/step<token>.
// After 1,000 and after all, it prints its heap's bytes and its open files.
#include <unistd.h>

#include "../../c/holdings.h"
#include "probe.h"

int main(int, char **arguments) {
    const std::vector<int32_t> weight(4096);
    for (int token = 0; token < 10000; token++) {
        const std::string folder = "0_1/" + std::to_string(token) + "/0_LinearOperation/";
        atb::Probe::IsTensorNeedSave({0}, "LinearOperation");
        atb::Probe::SaveTensor("2", "3", "4096", weight.data(), 4 * weight.size(), folder + "before/intensor0.bin");
        atb::Probe::SaveTensor("2", "3", "", &token, 4, folder + "after/outtensor0.bin");
        if (token != 999 && token != 9999) continue;
        while (access((arguments[1] + ("/step" + std::to_string(token))).c_str(), F_OK)) usleep(1000);
        printf("%zu %d\n", heap_bytes(), open_files());
    }
}

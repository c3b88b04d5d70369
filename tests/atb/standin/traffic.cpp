// Hands the probe 2 GiB of fp16 tensors over 4 tokens, with no computing and no copying in between.
// Each token has 256 linear operations in a row, of 512 KiB in, 1 MiB of weights and 512 KiB out.
// It prints the monotonic clock when the tensors are ready.
#include <time.h>
#include <unistd.h>

#include <cstdio>

#include "probe.h"

using atb::Probe;
using Halves = std::vector<uint16_t>;
constexpr int TOKENS = 4, OPERATIONS = 256;

static Halves randomHalves(size_t count) {
    static uint64_t state = 1;
    Halves halves(count);
    for (uint16_t &half : halves) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        half = (state >> 48 & 0x8fff) | 0x3000;
    }
    return halves;
}

static void store(const std::string &folder, const Halves &in, const Halves &weight, const Halves &out) {
    Probe::IsSaveTensorData();
    Probe::SaveTensor("2", "1", "256,1024", in.data(), 2 * in.size(), folder + "/intensor0.bin");
    Probe::SaveTensor("2", "1", "512,1024", weight.data(), 2 * weight.size(), folder + "/intensor1.bin");
    Probe::SaveTensor("2", "1", "256,1024", out.data(), 2 * out.size(), folder + "/outtensor0.bin");
}

int main() {
    std::vector<Halves> weights, activations{randomHalves(256 << 10)};
    for (int id = 0; id < OPERATIONS; id++) {
        weights.push_back(randomHalves(512 << 10));
        activations.push_back(randomHalves(256 << 10));
    }
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("ready %ld.%09ld\n", now.tv_sec, now.tv_nsec);

    for (int token = 0; token < TOKENS; token++) {
        // No activation equals one of another token.
        for (Halves &activation : activations) activation[0] ^= token + 1;
        for (int id = 0; id < OPERATIONS; id++) {
            bool isWanted = Probe::IsTensorNeedSave({id}, "LinearOperation");
            Probe::UpdateConfig();
            std::string folder = "0_" + std::to_string(getpid()) + "/" + std::to_string(token) + "/" +
                                 std::to_string(id) + "_LinearOperation";
            if (!Probe::IsExecuteCountInRange(token) || !isWanted) continue;
            if (!Probe::IsSaveTensorInSpecificDir(folder)) continue;
            const Halves &in = activations[id], &out = activations[id + 1];
            if (Probe::IsSaveTensorBefore()) store(folder + "/before", in, weights[id], out);
            if (Probe::IsSaveTensorAfter()) store(folder + "/after", in, weights[id], out);
        }
    }
}

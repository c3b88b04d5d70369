// The decoder's weights: the same on every run, in fp16 or quantised from it.
#pragma once

#include <cstdio>
#include <list>

#include "kernels.h"

namespace atb_speed {
using namespace atb;
using Tensors = std::vector<Tensor *>;

class Weights {
public:
    explicit Weights(bool isW8a8) : isW8a8(isW8a8) {}

    Tensor *empty() { return &owned.emplace_back(); }

    Tensor *zeros(int dtype, const Dims &dims) {
        Tensor *tensor = empty();
        tensor->allocate(dtype, dims);
        tensor->bytes.assign(tensor->bytes.size(), 0);
        return tensor;
    }

    // Uniform numbers. `names` are those of its equal parts along the first axis in a transformers Llama.
    Tensor *random(const Names &names, Dims dims, float mean, float deviation) {
        Dims part = dims;
        dims[0] *= names.size();
        Tensor *tensor = zeros(FLOAT16, dims);
        for (int64_t i = 0, count = tensor->count(); i < count; i++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            as<Half>(tensor)[i] = mean + deviation * sqrtf(3) * ((state >> 40) / float(1 << 23) - 1);
        }
        size_t size = tensor->bytes.size() / names.size(), start = saved.size();
        for (const std::string &name : names) {
            header += (header.empty() ? "{\"" : ",\"") + name + R"(.weight":{"dtype":"F16","shape":[)";
            header += join(part, ",");
            header += "],\"data_offsets\":[" + std::to_string(start) + "," + std::to_string(start + size) + "]}";
            start += size;
        }
        saved.append(as<char>(tensor), tensor->bytes.size());
        return tensor;
    }

    Tensors norm(const std::string &name, int64_t width) {
        return {random({name}, {width}, 1, 0.1), zeros(FLOAT16, {isW8a8 ? width : 1})};
    }

    // Weight, scale, offset, dequantisation scale and bias. Inputs are quantised to reach `inputRange`.
    // The dequantisation scale is right if `fault` is 1.
    Tensors projection(const Names &names, int64_t rows, int64_t depth, float gain, float inputRange, float fault) {
        Tensor *plain = random(names, {rows, depth}, 0, gain / sqrtf(depth));
        if (!isW8a8) return {plain, zeros(FLOAT16, {1}), zeros(FLOAT16, {1}), zeros(FLOAT16, {1}), zeros(FLOAT16, {1})};
        rows = plain->dims[0];
        Tensor *levels = zeros(INT8, plain->dims), *scale = zeros(FLOAT16, {1}), *offset = zeros(INT8, {1});
        Tensor *descale = zeros(INT64, {rows}), *bias = zeros(INT32, {rows}), *nz = empty();
        *as<Half>(scale) = inputRange / 127;
        *as<int8_t>(offset) = 3;
        std::vector<float> values = floats(plain);
        for (int64_t row = 0; row < rows; row++) {
            float largest = 0, *value = &values[row * depth];
            int8_t *level = as<int8_t>(levels) + row * depth;
            for (int64_t k = 0; k < depth; k++) largest = fmaxf(largest, fabsf(value[k]));
            for (int64_t k = 0; k < depth; k++) {
                level[k] = nearbyintf(value[k] / largest * 127);
                as<int32_t>(bias)[row] -= level[k] * *as<int8_t>(offset);
            }
            as<float>(descale)[2 * row] = largest / 127 * float(*as<Half>(scale)) * fault;
        }
        // One stand-alone operation converts every weight, so it takes id 0 and runs through many counts.
        toNz.setup({{levels}, {nz}});
        toNz.execute();
        return {nz, scale, offset, descale, bias};
    }

    // The fp16 weights, as safetensors.
    void save(const char *path) const {
        uint64_t length = header.size() + 1;
        std::string bytes = std::string(reinterpret_cast<char *>(&length), 8) + header + "}" + saved;
        FILE *file = fopen(path, "wb");
        if (!file || fwrite(bytes.data(), bytes.size(), 1, file) != 1 || fclose(file) != 0) abort();
    }

private:
    bool isW8a8;
    uint64_t state = 1;
    std::list<Tensor> owned;
    std::string header, saved;
    Operation toNz = transdata();
};
}  // namespace atb_speed

// The built-in operations. They sum in float and round each result to fp16, as the device does.
#pragma once

#include <cmath>
#include <cstring>

#include "operation.h"

namespace atb {
#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
constexpr int64_t HEAD = 16;

template <class T>
T *as(Tensor *tensor) {
    return reinterpret_cast<T *>(tensor->bytes.data());
}

inline std::vector<float> floats(Tensor *tensor) {
    std::vector<float> values(tensor->count());
    for (size_t i = 0; i < values.size(); i++) values[i] = as<Half>(tensor)[i];
    return values;
}

inline int8_t quantised(float value, Tensor *scale, Tensor *offset) {
    return fmaxf(-128, fminf(127, nearbyintf(value / float(*as<Half>(scale))) + *as<int8_t>(offset)));
}

inline void likeInput(Pack &p) { p.out[0]->allocate(FLOAT16, p.in[0]->dims); }
inline void likeInputInInt8(Pack &p) { p.out[0]->allocate(INT8, p.in[0]->dims); }

inline Operation gather() {
    auto infer = [](Pack &p) { p.out[0]->allocate(FLOAT16, {p.in[1]->count(), p.in[0]->dims[1]}); };
    auto launch = [](Pack &p) {
        int64_t width = p.in[0]->dims[1];
        for (int64_t row = 0; row < p.in[1]->count(); row++) {
            memcpy(as<Half>(p.out[0]) + row * width, as<Half>(p.in[0]) + as<int64_t>(p.in[1])[row] * width, 2 * width);
        }
    };
    const char *param = R"({"axis":0,"batchDims":0})";
    return {"GatherOperation", param, {"x", "indices"}, {"y"}, "Gather16I64Kernel", infer, launch};
}

inline Operation rmsNorm(bool quantises) {
    auto launch = [](Pack &p) {
        std::vector<float> x = floats(p.in[0]), gamma = floats(p.in[1]);
        size_t width = gamma.size();
        for (size_t row = 0; row < x.size(); row += width) {
            float squares = 0;
            for (size_t i = row; i < row + width; i++) squares += x[i] * x[i];
            for (size_t i = row; i < row + width; i++) {
                float y = x[i] / sqrtf(squares / width + 1e-5f) * gamma[i - row];
                if (p.out[0]->dtype == FLOAT16) as<Half>(p.out[0])[i] = y;
                else as<int8_t>(p.out[0])[i] = quantised(y + float(as<Half>(p.in[2])[i - row]), p.in[3], p.in[4]);
            }
        }
    };
    std::string param = R"({"layerType":1,"normParam":{"epsilon":1e-05,"quantType":)";
    Names in = quantises ? Names{"x", "gamma", "beta", "scale", "offset"} : Names{"x", "gamma"};
    if (!quantises) return {"RmsNormOperation", param + "0}}", in, {"y"}, "RmsNormKernel", likeInput, launch};
    return {"RmsNormOperation", param + "2}}", in, {"y"}, "RmsNormQuantKernel", likeInputInInt8, launch};
}

inline Operation linear() {
    auto infer = [](Pack &p) { p.out[0]->allocate(FLOAT16, {p.in[0]->dims[0], p.in[1]->dims[0]}); };
    auto launch = [](Pack &p) {
        std::vector<float> inputs = floats(p.in[0]), weights = floats(p.in[1]);
        int64_t depth = p.in[0]->dims[1], width = p.out[0]->dims[1];
        for (int64_t i = 0, count = p.out[0]->count(); i < count; i++) {
            float sum = 0, *x = &inputs[i / width * depth], *w = &weights[i % width * depth];
            for (int64_t k = 0; k < depth; k++) sum += x[k] * w[k];
            as<Half>(p.out[0])[i] = sum;
        }
    };
    const char *param = R"({"hasBias":false,"outDataType":-1,"transposeA":false,"transposeB":true})";
    return {"LinearOperation", param, {"x", "weight"}, {"y"}, "PpMatMulF16Kernel", infer, launch};
}

// The weight is NZ, and each int64 of the dequantisation scale holds a float's bits.
inline Operation linearInt8() {
    auto infer = [](Pack &p) { p.out[0]->allocate(FLOAT16, {p.in[0]->dims[0], p.in[2]->count()}); };
    auto launch = [](Pack &p) {
        int64_t depth = p.in[0]->dims[1], width = p.out[0]->dims[1], rows = p.in[1]->dims[2];
        for (int64_t i = 0, count = p.out[0]->count(); i < count; i++) {
            int64_t column = i % width;
            int32_t sum = as<int32_t>(p.in[2])[column];
            int8_t *x = as<int8_t>(p.in[0]) + i / width * depth, *w = as<int8_t>(p.in[1]);
            for (int64_t k = 0; k < depth; k++) sum += x[k] * w[(k / 32 * rows + column) * 32 + k % 32];
            as<Half>(p.out[0])[i] = sum * as<float>(p.in[3])[2 * column];
        }
    };
    const char *param = R"({"hasBias":true,"outDataType":1,"transposeA":false,"transposeB":true})";
    return {"LinearOperation", param, {"x", "weight", "bias", "deqScale"}, {"y"}, "PpMatMulI8NzKernel", infer, launch};
}

inline Operation transdata() {
    auto infer = [](Pack &p) {
        p.out[0]->allocate(INT8, {1, p.in[0]->dims[1] / 32, p.in[0]->dims[0], 32});
        p.out[0]->format = FRACTAL_NZ;
    };
    auto launch = [](Pack &p) {
        int64_t rows = p.in[0]->dims[0], depth = p.in[0]->dims[1];
        for (int64_t i = 0; i < rows * depth; i += 32) {
            memcpy(as<int8_t>(p.out[0]) + (i % depth / 32 * rows + i / depth) * 32, as<int8_t>(p.in[0]) + i, 32);
        }
    };
    return {"TransdataOperation", R"({"transdataType":2})", {"x"}, {"y"}, "TransdataNdToNzKernel", infer, launch};
}

inline Operation quantise() {
    auto launch = [](Pack &p) {
        std::vector<float> x = floats(p.in[0]);
        for (size_t i = 0; i < x.size(); i++) as<int8_t>(p.out[0])[i] = quantised(x[i], p.in[1], p.in[2]);
    };
    Names in{"x", "scale", "offset"};
    return {"ElewiseOperation", R"({"elewiseType":17})", in, {"y"}, "QuantPerChannelKernel", likeInputInInt8, launch};
}

template <bool ADDS>
Operation elewise() {
    auto launch = [](Pack &p) {
        std::vector<float> x = floats(p.in[0]), y = floats(p.in[1]);
        for (size_t i = 0; i < x.size(); i++) as<Half>(p.out[0])[i] = ADDS ? x[i] + y[i] : x[i] * y[i];
    };
    const char *param = ADDS ? R"({"elewiseType":8})" : R"({"elewiseType":9})";
    return {"ElewiseOperation", param, {"x", "y"}, {"z"}, ADDS ? "AddF16Kernel" : "MulF16Kernel", likeInput, launch};
}

inline Operation swish() {
    auto launch = [](Pack &p) {
        std::vector<float> x = floats(p.in[0]);
        for (size_t i = 0; i < x.size(); i++) as<Half>(p.out[0])[i] = x[i] / (1 + expf(-x[i]));
    };
    return {"ActivationOperation", R"({"activationType":4})", {"x"}, {"y"}, "SwishF16Kernel", likeInput, launch};
}

inline Operation split(const Names &parts) {
    auto infer = [](Pack &p) {
        int64_t width = p.in[0]->dims[1] / p.out.size();
        for (Tensor *part : p.out) part->allocate(FLOAT16, {p.in[0]->dims[0], width});
    };
    auto launch = [](Pack &p) {
        int64_t width = p.out[0]->dims[1], count = p.out.size();
        for (int64_t i = 0; i < p.in[0]->dims[0] * count; i++) {
            memcpy(as<Half>(p.out[i % count]) + i / count * width, as<Half>(p.in[0]) + i * width, 2 * width);
        }
    };
    std::string param = R"({"splitDim":-1,"splitNum":)" + std::to_string(parts.size()) + "}";
    return {"SplitOperation", param, {"x"}, parts, "SplitF16Kernel", infer, launch};
}

inline Operation rope() {
    auto infer = [](Pack &p) {
        for (Tensor *rotated : p.out) rotated->allocate(FLOAT16, p.in[0]->dims);
    };
    auto launch = [](Pack &p) {
        std::vector<float> cos = floats(p.in[2]), sin = floats(p.in[3]);
        for (int which : {0, 1}) {
            std::vector<float> x = floats(p.in[which]);
            for (size_t i = 0; i < x.size(); i++) {
                size_t angle = i / p.in[0]->dims[1] * HEAD + i % HEAD;
                float partner = i % HEAD < HEAD / 2 ? -x[i + HEAD / 2] : x[i - HEAD / 2];
                as<Half>(p.out[which])[i] = x[i] * cos[angle] + partner * sin[angle];
            }
        }
    };
    Names in{"query", "key", "cos", "sin", "seqlen"};
    return {"RopeOperation", R"({"rotaryCoeff":2})", in, {"ropeQ", "ropeK"}, "RopeKernel", infer, launch};
}

// It writes the caches in place, and has no parameters.
inline Operation reshapeAndCache() {
    auto launch = [](Pack &p) {
        int64_t width = p.in[0]->dims[1], first = *as<int32_t>(p.in[4]);
        for (int which : {0, 1}) {
            memcpy(as<Half>(p.out[which]) + first * width, as<Half>(p.in[which]), p.in[which]->bytes.size());
        }
    };
    Names in{"key", "value", "keyCache", "valueCache", "slotMapping"}, out{"keyCacheOut", "valueCacheOut"};
    return {"ReshapeAndCacheOperation", "", in, out, "ReshapeAndCacheNdKernel", [](Pack &) {}, launch};
}

// The queries are the last rows of a sequence, and each sees the rows up to its own.
inline Operation attention(bool isPrefill) {
    auto launch = [](Pack &p) {
        std::vector<float> q = floats(p.in[0]), k = floats(p.in[1]), v = floats(p.in[2]);
        int64_t width = p.in[0]->dims[1], earlier = *as<int32_t>(p.in[3]) - p.in[0]->dims[0];
        for (int64_t head = 0; head < p.in[0]->count(); head += HEAD) {
            float total = 0, mixed[HEAD] = {};
            for (int64_t row = 0; row <= earlier + head / width; row++) {
                float score = 0, *key = &k[row * width + head % width], *value = &v[row * width + head % width];
                for (int i = 0; i < HEAD; i++) score += q[head + i] * key[i];
                float weight = expf(score / sqrtf(HEAD));
                total += weight;
                for (int i = 0; i < HEAD; i++) mixed[i] += weight * value[i];
            }
            for (int i = 0; i < HEAD; i++) as<Half>(p.out[0])[head + i] = mixed[i] / total;
        }
    };
    const char *name = isPrefill ? "SelfAttentionOperation" : "PagedAttentionOperation";
    const char *kernel = isPrefill ? "UnpadFlashAttentionNdKernel" : "PagedAttentionMaskNdKernel";
    Names in{"query", "key", "value", "seqLen"};
    return {name, R"({"headNum":4,"qkScale":0.25})", in, {"y"}, kernel, likeInput, launch};
}
}  // namespace atb

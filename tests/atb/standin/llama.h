// A small Llama as two models, prefill and decode, over the same weights and caches.
#pragma once

#include "layer.h"
#include "model.h"
#include "weights.h"

namespace atb_speed {
constexpr int64_t WIDTH = 64, INNER = 128, VOCABULARY = 96, POSITIONS = 32, PROMPT = 7;

struct Options {
    bool isW8a8 = false;
    int layers = 12;
    // The layer and the projection whose dequantisation scale is multiplied by `fault`.
    int faultyLayer = -1;
    std::string faultyLinear = "down";
    float fault = 2;
};

class Llama {
public:
    explicit Llama(const Options &options) : weights(options.isW8a8) {
        embedding = weights.random({"model.embed_tokens"}, {VOCABULARY, WIDTH}, 0, 1);
        for (int index = 0; index < options.layers; index++) {
            std::string own = "model.layers." + std::to_string(index) + ".", at = own + "self_attn.";
            auto fault = [&](const char *linear) {
                return index == options.faultyLayer && linear == options.faultyLinear ? options.fault : 1;
            };
            layers.push_back({
                weights.norm(own + "input_layernorm", WIDTH),
                weights.projection({at + "q_proj", at + "k_proj", at + "v_proj"}, WIDTH, WIDTH, 1, 4.5, fault("qkv")),
                weights.projection({at + "o_proj"}, WIDTH, WIDTH, 0.5, 4, fault("o")),
                weights.norm(own + "post_attention_layernorm", WIDTH),
                weights.projection({own + "mlp.gate_proj", own + "mlp.up_proj"}, INNER, WIDTH, 1, 4.5, fault("gate_up")),
                weights.projection({own + "mlp.down_proj"}, WIDTH, INNER, 0.5, 8, fault("down")),
            });
            for (Tensors *caches : {&keys, &values}) {
                caches->push_back(weights.zeros(FLOAT16, {1, POSITIONS, WIDTH / HEAD, HEAD}));
            }
        }
        finalNorm = weights.random({"model.norm"}, {WIDTH}, 1, 0.1);
        head = weights.random({"lm_head"}, {VOCABULARY, WIDTH}, 0, 1 / sqrtf(WIDTH));
        for (int64_t i = 0; i < POSITIONS * HEAD; i++) {
            float angle = i / HEAD * powf(10000, -2.0f * (i % (HEAD / 2)) / HEAD);
            as<Half>(cosTable)[i] = cosf(angle);
            as<Half>(sinTable)[i] = sinf(angle);
        }
        build(prefillModel, options.isW8a8, true);
        build(decodeModel, options.isW8a8, false);
    }

    // The token at position i is always (7 i + 3) mod 96, so that fp16 and W8A8 see the same input.
    std::vector<float> forward(bool isPrefill) {
        int64_t count = isPrefill ? PROMPT : 1, first = isPrefill ? 0 : seen % POSITIONS;
        tokens.allocate(INT64, {count});
        positions.allocate(INT64, {count});
        slots.allocate(INT32, {count});
        for (int64_t i = 0; i < count; i++) {
            as<int64_t>(&tokens)[i] = (7 * (first + i) + 3) % VOCABULARY;
            as<int64_t>(&positions)[i] = as<int32_t>(&slots)[i] = first + i;
        }
        *as<int32_t>(length) = seen = first + count;
        *as<int64_t>(lastRow) = count - 1;
        (isPrefill ? prefillModel : decodeModel).forward();
        return floats(&logits);
    }

    Weights weights;

private:
    void build(Model &model, bool isW8a8, bool isPrefill) {
        auto internal = [&] { return model.bind("internal", weights.empty()); };
        auto input = [&](Tensor *tensor) { return model.bind("in", tensor); };
        auto weight = [&](Tensor *tensor) { return model.bind("weight", tensor); };
        Tensor *hidden = internal(), *cos = internal(), *sin = internal();
        model.add(Operation("WordEmbedding", {"table", "ids"}, {"y"}).add(gather(), {"table", "ids"}, {"y"}),
                  {{weight(embedding), input(&tokens)}, {hidden}});
        model.add(Operation("PositionalEmbeddingGather", {"ids", "cosTable", "sinTable"}, {"cos", "sin"})
                      .add(gather(), {"cosTable", "ids"}, {"cos"})
                      .add(gather(), {"sinTable", "ids"}, {"sin"}),
                  {{input(&positions), input(cosTable), input(sinTable)}, {cos, sin}});
        Operation graph = layer(isW8a8, isPrefill);
        for (size_t index = 0; index < layers.size(); index++) {
            Tensors in;
            for (const Tensors &group : layers[index]) {
                for (Tensor *tensor : group) in.push_back(weight(tensor));
            }
            in.insert(in.end(), {hidden, input(keys[index]), input(values[index]), cos, sin});
            in.insert(in.end(), {input(&slots), input(length)});
            model.add(graph, {in, {hidden = internal()}});
        }
        Tensor *normed = internal();
        model.add(rmsNorm(false), {{hidden, weight(finalNorm)}, {normed}});
        model.add(Operation("LmHead", {"x", "weight", "row"}, {"y"})
                      .add(gather(), {"x", "row"}, {"last"})
                      .add(linear(), {"last", "weight"}, {"y"}),
                  {{normed, weight(head), input(lastRow)}, {model.bind("out", &logits)}});
    }

    std::vector<std::vector<Tensors>> layers;
    Tensors keys, values;
    Tensor tokens, positions, slots, logits, *embedding, *finalNorm, *head;
    Tensor *length = weights.zeros(INT32, {1}), *lastRow = weights.zeros(INT64, {1});
    Tensor *cosTable = weights.zeros(FLOAT16, {POSITIONS, HEAD}), *sinTable = weights.zeros(FLOAT16, {POSITIONS, HEAD});
    Model prefillModel{"LlamaPrefillModel"}, decodeModel{"LlamaDecoderModel"};
    int64_t seen = 0;
};
}  // namespace atb_speed

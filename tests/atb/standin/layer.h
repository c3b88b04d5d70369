// The graphs of a Llama layer, with the names and the nesting that MindIE gives them.
#pragma once

#include "kernels.h"

namespace atb_speed {
using namespace atb;

inline Names operator+(Names first, const Names &second) {
    for (const std::string &name : second) first.push_back(name);
    return first;
}

// Every projection takes these five. In fp16, the last four are placeholders.
inline Names projection(const std::string &name) {
    return {name + ".weight", name + ".scale", name + ".offset", name + ".descale", name + ".bias"};
}

inline Names norm(const std::string &name) { return {name + ".gamma", name + ".beta"}; }

inline Operation fusionLinear(bool isW8a8, bool isInputQuantised) {
    const char *name = !isW8a8 ? "LinearNoQuant" : isInputQuantised ? "LinearDequantOnly" : "LinearQuant";
    Operation graph(name, Names{"x"} + projection("p"), {"y"});
    if (!isW8a8) return graph.add(linear(), {"x", "p.weight"}, {"y"});
    if (!isInputQuantised) graph.add(quantise(), {"x", "p.scale", "p.offset"}, {"x8"});
    return graph.add(linearInt8(), {isInputQuantised ? "x" : "x8", "p.weight", "p.bias", "p.descale"}, {"y"});
}

inline Operation normLinear(bool isW8a8) {
    Names normInputs = isW8a8 ? Names{"x", "n.gamma", "n.beta", "p.scale", "p.offset"} : Names{"x", "n.gamma"};
    return Operation("NormLinear", Names{"x"} + norm("n") + projection("p"), {"y"})
        .add(rmsNorm(isW8a8), normInputs, {"normed"})
        .add(fusionLinear(isW8a8, true), Names{"normed"} + projection("p"), {"y"});
}

inline Operation layer(bool isW8a8, bool isPrefill) {
    Names x{"x"}, qkv{"q", "k", "v"}, caches{"kCache", "vCache"};
    Names toQkv = x + norm("n1") + projection("qkv"), rotary{"q", "k", "cos", "sin", "length"};
    Names cached = qkv + caches + Names{"slots", "length"};
    Names step = caches + Names{"cos", "sin", "slots", "length"};
    Names mlpWeights = norm("n2") + projection("gateUp") + projection("down");

    Operation qkvSplit("QKVLinearSplitPack", toQkv, qkv);
    qkvSplit.add(normLinear(isW8a8), toQkv, {"packed"}).add(split(qkv), {"packed"}, qkv);
    Operation embedding("RotaryPositionEmbedding", rotary, {"rq", "rk"});
    embedding.add(rope(), rotary, {"rq", "rk"});
    Operation core("SelfAttention", cached, {"y"});
    core.add(reshapeAndCache(), {"k", "v", "kCache", "vCache", "slots"}, caches);
    core.add(attention(isPrefill), (isPrefill ? qkv : Names{"q"} + caches) + Names{"length"}, {"y"});

    Operation attentionBlock("Attention", toQkv + projection("o") + step, {"y"});
    attentionBlock.add(qkvSplit, toQkv, qkv)
        .add(embedding, rotary, {"rq", "rk"})
        .add(core, {"rq", "rk", "v", "kCache", "vCache", "slots", "length"}, {"mixed"})
        .add(fusionLinear(isW8a8, false), Names{"mixed"} + projection("o"), {"y"});

    Operation mlp("MlpGateUpWeightPack", x + mlpWeights, {"y"});
    mlp.add(normLinear(isW8a8), x + norm("n2") + projection("gateUp"), {"packed"})
        .add(split({"gate", "up"}), {"packed"}, {"gate", "up"})
        .add(swish(), {"gate"}, {"activated"})
        .add(elewise<false>(), {"activated", "up"}, {"gated"})
        .add(fusionLinear(isW8a8, false), Names{"gated"} + projection("down"), {"y"});

    Names weights = norm("n1") + projection("qkv") + projection("o") + mlpWeights;
    return Operation(isPrefill ? "Prefill_layer" : "Decoder_layer", weights + x + step, {"y"})
        .add(attentionBlock, toQkv + projection("o") + step, {"attended"})
        .add(elewise<true>(), {"x", "attended"}, {"residual"})
        .add(mlp, Names{"residual"} + mlpWeights, {"fed"})
        .add(elewise<true>(), {"residual", "fed"}, {"y"});
}
}  // namespace atb_speed

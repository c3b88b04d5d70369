"""A tiny Hugging Face model, and the same model as other frameworks lay it out."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from models import Calls
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

HEAD, HEADS, KEY_HEADS = 12, 4, 2


def tiny(kind, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **tokens, num_attention_heads=HEADS, initializer_range=0.1, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model


def qwen(tied=False):
    return tiny("qwen3", num_key_value_heads=KEY_HEADS, head_dim=HEAD, tie_word_embeddings=tied)


def gpt2():
    return tiny("gpt2", n_positions=16, attn_implementation="eager")


def mixture():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return tiny("qwen3_moe", num_key_value_heads=KEY_HEADS, **experts)


def llama():
    return tiny("llama", num_key_value_heads=KEY_HEADS, rms_norm_eps=1e-5)


def phi(llama):
    """Phi-3 is Llama with fused projections."""
    model, weights = tiny("phi3", num_key_value_heads=KEY_HEADS), llama.state_dict()
    for name in model.state_dict().keys() - weights.keys():
        fused, parts = ("qkv", "qkv") if "qkv" in name else ("gate_up", ("gate", "up"))
        weights[name] = torch.cat([weights.pop(name.replace(fused, part)) for part in parts])
    model.load_state_dict(weights)
    return model


class Reduce(torch.autograd.Function):
    """Sums over a group in forward or in backward, and hands on unchanged in the other."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return summed(x, group) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else summed(grad, ctx.group), None, None


def summed(x, group):
    dist.all_reduce(x := x.clone(), group=group)
    return x


class Linear(nn.Module):
    def __init__(self, weight, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.weight, self.before, self.after = nn.Parameter(weight.detach().clone()), before, after

    def forward(self, x):
        return self.after(F.linear(self.before(x), self.weight))


def shard_by_hand(model, group, unreduced=""):
    """Attention reduces inside its row layer, and the MLP after it. A key's head is copied if there are too few."""
    rank, size = group.rank(), group.size()

    def column(layer, parts=size, path=None):
        return Linear(layer.weight.chunk(parts)[rank * parts // size], before=reduction(path, in_forward=False))

    def reduction(path, in_forward=True):
        return lambda y: y if path == unreduced else Reduce.apply(y, group, in_forward)

    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        attention.q_proj = column(attention.q_proj)
        mlp.gate_proj, mlp.up_proj = (column(own, path=f"{number}.mlp") for own in (mlp.gate_proj, mlp.up_proj))
        parts = min(size, KEY_HEADS)
        attention.k_proj, attention.v_proj = column(attention.k_proj, parts), column(attention.v_proj, parts)
        attention.num_key_value_groups = HEADS // size // (KEY_HEADS // parts)
        attention.o_proj = Linear(attention.o_proj.weight.chunk(size, 1)[rank], after=reduction(f"{number}.o_proj"))
        mlp.down_proj = Linear(mlp.down_proj.weight.chunk(size, 1)[rank])
        mlp.register_forward_hook(lambda _, __, y, reduce=reduction(f"{number}.down_proj"): reduce(y))  # noqa: B008
    return model


def attend(x, q, k, v, norms, rotation, core):
    q, k, v = (part.reshape(*x.shape[:2], -1, HEAD) for part in (q, k, v))
    q, k = apply_rotary_pos_emb(norms[0](q), norms[1](k), *rotation, unsqueeze_dim=2)
    return core(q, k, v)


def causal(q, k, v):
    heads_first = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


class FusedAttention(nn.Module):
    def __init__(self, own, order):
        super().__init__()
        weights = [getattr(own, f"{name}_proj").weight for name in "qkv"]
        self.sizes = [len(weight) for weight in weights]
        self.qkv_proj = Linear(torch.cat([weights["qkv".index(name)] for name in order]))
        self.q_norm, self.k_norm, self.o_proj = own.q_norm, own.k_norm, own.o_proj

    def forward(self, hidden_states, position_embeddings, **_):
        parts, norms = self.qkv_proj(hidden_states).split(self.sizes, -1), (self.q_norm, self.k_norm)
        return self.o_proj(attend(hidden_states, *parts, norms, position_embeddings, causal)), None


class SiluAndMul(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class FusedMlp(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.gate_up_proj = Linear(torch.cat([own.gate_proj.weight, own.up_proj.weight]))
        self.act_fn, self.down_proj = SiluAndMul(), own.down_proj

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


def fuse(model, last_order="qkv"):
    for layer in model.model.layers:
        order = last_order if layer is model.model.layers[-1] else "qkv"
        layer.self_attn, layer.mlp = FusedAttention(layer.self_attn, order), FusedMlp(layer.mlp)
    return model


def as_vllm(model):
    """Flat tokens with their positions, a residual that travels beside the hidden states, and no logits."""

    def norm(own):
        def run(_, x, residual=None):
            return own.forward(x) if residual is None else (own.forward(x + residual), x + residual)

        module = Calls(run)
        module.weight = own.weight
        return module

    def layer(self, positions, hidden, residual):
        hidden, residual = (
            (self.input_layernorm(hidden), hidden) if residual is None else self.input_layernorm(hidden, residual)
        )
        hidden = self.self_attn(positions=positions, hidden_states=hidden)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden), residual

    def attention(self, positions, hidden_states):
        parts = self.qkv_proj(hidden_states).split([HEADS * HEAD, KEY_HEADS * HEAD, KEY_HEADS * HEAD], -1)
        q, k, v = (part.unflatten(1, (-1, HEAD)) for part in parts)
        cos, sin = (table[0] for table in rotary.forward(q, positions[None]))
        q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), cos, sin)
        lengths = (positions == 0).cumsum(0).bincount()[1:].tolist()
        texts = zip(*(part[None].split(lengths, 1) for part in (q, k, v)))
        return self.o_proj(torch.cat([causal(*text)[0] for text in texts]))

    def body(self, input_ids, positions):
        hidden, residual = self.embed_tokens(input_ids), None
        for own in self.layers:
            hidden, residual = own(positions, hidden, residual)
        return self.norm(hidden, residual)[0]

    inner, rotary = fuse(model).model, model.model.rotary_emb
    layers = nn.ModuleList(
        Calls(
            layer,
            input_layernorm=norm(own.input_layernorm),
            self_attn=Calls(attention, **dict(own.self_attn.named_children())),
            post_attention_layernorm=norm(own.post_attention_layernorm),
            mlp=own.mlp,
        )
        for own in inner.layers
    )
    inner = Calls(body, embed_tokens=inner.embed_tokens, layers=layers, norm=norm(inner.norm))
    return Calls(lambda self, input_ids, positions: self.model(input_ids, positions), model=inner)


def as_megatron(model):
    """Megatron's names, its sequence-first activations, and its rows of q, k and v in groups."""

    def attention(self, x, rotation):
        grouped = self.linear_qkv(x).unflatten(-1, (KEY_HEADS, -1))
        parts, norms = grouped.split([HEADS // KEY_HEADS * HEAD, HEAD, HEAD], -1), (self.q_layernorm, self.k_layernorm)
        return self.linear_proj(attend(x, *parts, norms, rotation, self.core_attention))

    def layer(self, hidden_states, rotary_pos_emb):
        x = hidden_states + self.self_attention(self.input_layernorm(hidden_states), rotary_pos_emb)
        return x + self.mlp(self.pre_mlp_layernorm(x))

    def convert(own):
        weights = [getattr(own.self_attn, f"{name}_proj").weight.unflatten(0, (KEY_HEADS, -1)) for name in "qkv"]
        self_attention = Calls(
            attention,
            linear_qkv=Linear(torch.cat(weights, 1).flatten(0, 1)),
            q_layernorm=own.self_attn.q_norm,
            k_layernorm=own.self_attn.k_norm,
            core_attention=Calls(lambda _, *parts: causal(*(x.transpose(0, 1) for x in parts)).transpose(0, 1)),
            linear_proj=own.self_attn.o_proj,
        )
        mlp = Calls(
            lambda self, x: self.linear_fc2(SiluAndMul.forward(None, self.linear_fc1(x))),
            linear_fc1=FusedMlp(own.mlp).gate_up_proj,
            linear_fc2=own.mlp.down_proj,
        )
        norms = {"input_layernorm": own.input_layernorm, "pre_mlp_layernorm": own.post_attention_layernorm}
        return Calls(layer, self_attention=self_attention, mlp=mlp, **norms)

    def decoder(self, hidden_states):
        tables = model.model.rotary_emb.forward(hidden_states, torch.arange(len(hidden_states))[None])
        for own in self.layers:
            hidden_states = own(hidden_states=hidden_states, rotary_pos_emb=[x.transpose(0, 1) for x in tables])
        return self.final_layernorm(hidden_states)

    layers = nn.ModuleList(map(convert, model.model.layers))
    return Calls(
        lambda self, input_ids: self.output_layer(self.decoder(self.embedding(input_ids))).transpose(0, 1),
        embedding=Calls(
            lambda self, ids: self.word_embeddings(ids).transpose(0, 1), word_embeddings=model.model.embed_tokens
        ),
        decoder=Calls(decoder, layers=layers, final_layernorm=model.model.norm),
        output_layer=model.lm_head,
    )


def stage_of(model, stage, stages):
    """Its layers are numbered from 0 again."""
    count = len(model.model.layers) // stages
    model.model.layers = model.model.layers[stage * count : (stage + 1) * count]
    if stage > 0:
        model.model.embed_tokens = nn.Identity()
    if stage < stages - 1:
        model.model.norm, model.lm_head = nn.Identity(), nn.Identity()
    return model

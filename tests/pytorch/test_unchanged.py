"""A captured run gives the same bits as a plain one."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import tensortap
import torch
import torch.nn.functional as F
import transformers
from models import decoder, features, mlp, tokens
from torch import nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LEVELS = ["L0", "L1", "mix"]


def assert_unchanged(make, work, level="mix", **config):
    """`work` is given what `make` returns, and returns tensors. Returns the dump."""
    results = []
    for is_captured in (False, True):
        torch.manual_seed(0)
        model = make()
        with tensortap.capture(model, "dump", level=level, **config) if is_captured else contextlib.nullcontext():
            tensors = tree_leaves(work(model))
        results.append([tensor.detach().flatten().contiguous().view(torch.uint8).tolist() for tensor in tensors])
    assert results[0] and results[0] == results[1]
    dump = tensortap.load("dump")
    assert dump.complete, dump.gaps
    return dump


def llama():
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    for module in model.modules():
        module.inplace = True
    return model


MODELS = {
    "llama": (llama, lambda model: model(input_ids=tokens(), labels=tokens()).loss),
    "resnet": (resnet, lambda model: model(torch.randn(2, 3, 32, 32), labels=torch.tensor([0, 1])).loss),
    "reentrant": (lambda: decoder(reentrant=True), lambda model: model(tokens())),
    "checkpointed": (lambda: decoder(reentrant=False), lambda model: model(tokens())),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_updated_weights(name, level, autocast):
    make, loss_of = MODELS[name]

    def work(model):
        optimizer, seen = torch.optim.AdamW(model.parameters()), []
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = loss_of(model)
            loss.backward()
            optimizer.step()
            seen += [loss, *(weight.grad for weight in model.parameters())]
        return seen, list(model.state_dict().values()), torch.rand(1)

    dump = assert_unchanged(make, work, level, task="tensor" if level == "L0" else "statistics")
    assert {record.phase for record in dump} == {"forward", "backward", "optimizer"}


@pytest.mark.parametrize("level", LEVELS)
def test_generation_under_inference_mode(level):
    def work(model):
        with torch.inference_mode():
            options = {"max_new_tokens": 3, "do_sample": True, "output_logits": True, "return_dict_in_generate": True}
            return model.generate(tokens(), **options).logits

    assert len(assert_unchanged(lambda: llama().bfloat16().eval(), work, level).find("LlamaForCausalLM")) == 3


def test_the_fused_path_of_nn_transformer_is_kept():
    def work(model):
        with torch.no_grad():
            return model(torch.randn(2, 9, 32))

    dump = assert_unchanged(lambda: nn.TransformerEncoderLayer(32, 4, batch_first=True).eval(), work)
    assert dump.find("_transformer_encoder_layer_fwd")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.prod(),
        lambda x: x.prod(1),
        lambda x: x.cumprod(1),
        lambda x: x.masked_fill(x > 1, x[0, 0]),
        lambda x: x.max() + x.median(),
        lambda x: x * torch.linalg.svdvals(x.detach()),
        lambda x: x * torch.linalg.matrix_norm(x.detach(), 2),
        lambda x: x * torch.linalg.eigvalsh(x.detach() @ x.detach().T),
        lambda x: x * torch.linalg.eigvals(x.detach()).real,
        lambda x: F.cross_entropy(x, torch.arange(40) - 1, torch.rand(40), ignore_index=-1, label_smoothing=0.1),
    ],
)
def test_kernels_that_take_another_path_under_a_mode(function):
    def work(_):
        seen = []
        for _ in range(8):
            x = (1 + torch.randn(40, 40) / 10).requires_grad_()
            y = function(x)
            y.backward(torch.randn_like(y))
            seen += [y, x.grad]
        return seen

    assert_unchanged(mlp, work)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_selective_checkpointing(level):
    def work(model):
        def policy():
            return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

        x = torch.randn(2, 5, 64, requires_grad=True)
        checkpoint.checkpoint(
            model, x, torch.randn(3).cfloat().conj(), use_reentrant=False, context_fn=policy
        ).sum().backward()
        return x.grad

    class WithAnOddArgument(nn.Sequential):
        def forward(self, x, conjugate):
            return super().forward(x)

    assert assert_unchanged(lambda: WithAnOddArgument(*decoder().blocks), work, level).find("Linear.backward")


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize("wrap", ["module", "function", "method"])
def test_torch_compile_still_compiles_and_the_dump_says_what_it_missed(level, wrap):
    runs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: runs.append(1) or compiled(*args)

    def work(model):
        torch._dynamo.reset()
        if wrap == "method":
            model.compile(backend=backend)
        call = {"module": model, "function": lambda x: model(x)}.get(wrap)
        call = torch.compile(call, backend=backend) if call else model
        for _ in range(12):
            call(tokens()).backward()
        return [weight.grad for weight in model.parameters()]

    dump = assert_unchanged(decoder, work, level)
    assert len(runs) == 24
    assert any("compile" in what for what in dump.unseen)


def test_higher_order_operators():
    from torch.nn.attention.flex_attention import flex_attention

    def work(_):
        torch._dynamo.reset()
        q, k, v = torch.randn(3, 1, 2, 16, 16)
        return flex_attention(q, k, v), torch.cond(q.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (q.clone(),))

    assert_unchanged(mlp, work)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_function_transforms_double_backward_and_closures(level):
    def work(model):
        x = features().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = model(features()).square().sum()
            loss.backward()
            return loss

        return (
            x.grad,
            torch.func.vmap(torch.func.jacrev(model))(features()),
            optimizer.step(closure),
            list(model.parameters()),
        )

    assert assert_unchanged(mlp, work, level).find("Optimizer.LBFGS")


def test_start_and_stop_need_not_nest_with_the_programs_own_blocks():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **(kwargs or {}))

    model, x = mlp(), features()
    with tensortap.capture(model, "dump", level="mix") as run:
        with torch.inference_mode():
            run.stop()
        assert (x + 1).shape == x.shape
        with Counting() as counting:
            run.start()
            x.cos()
        model(x)
    assert counting.count == 1 and torch._C._len_torch_dispatch_stack() == 0
    assert all(map(tensortap.load("dump").find, ["Aten.cos", "Aten.tanh"]))


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_nothing_is_kept_alive_or_left_on_the_model(level):
    model, original, activations = decoder(), nn.Module._call_impl, []
    hook = model.blocks[1].register_forward_hook(
        lambda _, __, result: activations.append(weakref.ref(result.untyped_storage()))
    )
    gc.disable()
    try:
        with tensortap.capture(model, "dump", level=level):
            model(tokens())
            model(tokens()).backward()
            assert [activation() for activation in activations] == [None, None]
            hook.remove()
            assert pickle.dumps(copy.deepcopy(model))
    finally:
        gc.enable()
    assert nn.Module._call_impl is original
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def test_jagged_tensors():
    def work(model):
        rows = torch.nested.as_nested_tensor([model(torch.ones(size, 4)) for size in (2, 3)], layout=torch.jagged)
        assert (rows.layout, rows.dim(), rows.size(0), rows.is_contiguous()) == (torch.jagged, 3, 2, True)
        rows.tanh().values().sum().backward()
        return [*rows.unbind(), model.weight.grad]

    assert assert_unchanged(lambda: nn.Linear(4, 4), work).find("Aten.tanh")

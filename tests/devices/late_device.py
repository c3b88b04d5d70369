"""A stand-in for torch_npu: a PrivateUse1 backend whose work is queued, and runs only once the test lets it.

Its tensors have no memory of their own; each storage has a twin on the host. Whatever would make a real host wait for
the device raises, and is kept in `faults` in case somebody swallows the error. Importing it registers the backend,
which a process can do only once.
"""

import collections
import contextlib
import functools
import threading
import time
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
FRACTAL_NZ, ND = 29, 2
# torch_npu has a kernel for each. Any other fails here, and so all that wait for the device, such as `nonzero`.
OPERATORS = """amax amin bitwise_and bitwise_and_ cat clamp_ div_ fill_ index_select maximum mul mul_ nan_to_num
    nan_to_num_ neg sub sum add_ addmm mm relu_ threshold_backward"""
faults, launched, refused = [], [], set()
streams = collections.defaultdict(collections.deque)
state = types.SimpleNamespace(stream="default", is_capturing=False, bytes=0, peak=0)


class Module(_DummyBackendModule):
    matmul = conv = types.SimpleNamespace(allow_hf32=False)

    def current_stream(self, device=None):
        return state.stream

    def is_current_stream_capturing(self):
        return state.is_capturing

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.zeros(16, dtype=torch.uint8)

    def synchronize(self, device=None):
        fault("synchronize")


def fault(what):
    faults.append(what)
    raise RuntimeError(what)


def run(stream="default"):
    """Does what is queued on the stream."""
    with torch._C._DisableTorchDispatch(), torch.inference_mode():
        while streams[stream]:
            streams[stream].popleft()()


@contextlib.contextmanager
def running():
    """In the block the device works, on a thread of its own."""
    stop = threading.Event()

    def work():
        while not stop.is_set() or any(streams.values()):
            for stream in list(streams):
                run(stream)
            time.sleep(0.001)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def to_device(tensor):
    """For setting up: the numbers are there at once."""
    made = empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    twin(made).copy_(tensor.detach())
    return made


def tiled(tensor):
    """In a private format, whose memory is in another order and which only `npu_format_cast` can read."""
    made = to_device(tensor.flip(0))
    made.untyped_storage().format = FRACTAL_NZ
    return made


def twin(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    storage = value.untyped_storage()
    if storage.format != ND:
        fault("a private format was read as it lies")
    return torch.empty(0, dtype=value.dtype).set_(storage.twin, value.storage_offset(), value.shape, value.stride())


class Allocation:
    def __init__(self, size):
        self.size = size
        state.bytes += size
        state.peak = max(state.peak, state.bytes)

    def __del__(self):
        state.bytes -= self.size


def empty_strided(size, stride, dtype=None, **_):
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    length = like.untyped_storage().nbytes()
    made = torch._C._acc.create_empty_tensor((0,), like.dtype)
    # Nothing can be read at this address.
    storage = torch._C._construct_storage_from_data_pointer(64, made.device, length)
    as_on_host(aten.set_.source_Storage_storage_offset)(made, storage, 0, size, stride)
    storage = made.untyped_storage()
    storage.twin, storage.format = torch.zeros(length, dtype=torch.uint8).untyped_storage(), ND
    storage.allocation = Allocation(length)
    return made


def empty(size, dtype=None, **_):
    return empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def as_on_host(view):
    return lambda *args: view.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)


def launch(name, work):
    if state.is_capturing:
        fault(f"{name} was launched into a graph")
    if name in refused:
        raise RuntimeError(f"{name} is not supported")
    launched.append(name)
    streams[state.stream].append(work)


def copy_(to, source, non_blocking=False):
    for host in (side for side in (to, source) if side.is_cpu):
        if not (non_blocking and hasattr(host.untyped_storage(), "is_page_locked") and to.dtype == source.dtype):
            fault("a copy that waits for the device")
    twins = twin(to), twin(source)
    launch("copy_", lambda: twins[0].copy_(twins[1]))
    return to


def any_other(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if any(leaf.dtype == torch.float64 and leaf.dim() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
        fault(f"{name} in float64")
    twins, named_twins = tree_map(twin, (args, kwargs))
    if operator._schema.is_mutable:
        launch(name, lambda: operator(*twins, **named_twins))
        written = [kwargs[argument.name] for argument in operator._schema.arguments if argument.is_out] or args[:1]
        return written[0] if len(written) == 1 else tuple(written)
    # A run on what the memory holds now, which is not yet the input, only to learn the shapes.
    shapes = operator(*twins, **named_twins)
    made = tree_map(lambda x: x if x is None else empty_strided(x.shape, x.stride(), x.dtype), shapes)
    results = tree_leaves(tree_map(twin, made))

    def work():
        for result, numbers in zip(results, tree_leaves(operator(*twins, **named_twins))):
            if result is not None:
                result.copy_(numbers)

    launch(name, work)
    return made


def format_cast(tensor, format):
    storage, made = tensor.untyped_storage(), empty(tensor.shape, tensor.dtype)
    source, result = torch.empty(0, dtype=tensor.dtype).set_(storage.twin, 0, tensor.shape), twin(made)
    launch("npu_format_cast", lambda: result.copy_(source.flip(0)))
    return made


def page_locked(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def empty_on_host(*args, pin_memory=False, own=torch.empty, **kwargs):
    return page_locked(own(*args, **kwargs)) if pin_memory else own(*args, **kwargs)


_setup_privateuseone_for_python_backend("npu", Module())
# A backend in Python cannot give torch an allocator of pinned memory.
torch.empty, torch.Tensor.pin_memory = empty_on_host, lambda tensor: page_locked(tensor.clone())
torch.Tensor.record_stream = lambda tensor, stream: setattr(tensor.untyped_storage(), "used_on", stream)
kernels, own = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "DEF")
for view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
    kernels.impl(view, as_on_host(view), "PrivateUse1")
for name, kernel in {"empty.memory_format": empty, "empty_strided": empty_strided, "copy_": copy_}.items():
    kernels.impl(name, kernel, "PrivateUse1")
for packet in (getattr(aten, name) for name in OPERATORS.split()):
    for operator in (getattr(packet, overload) for overload in packet.overloads()):
        if torch._C._dispatch_has_kernel(operator.name()) and not operator._can_decompose():
            kernels.impl(operator, functools.partial(any_other, operator), "PrivateUse1")
kernels.impl("_local_scalar_dense", lambda tensor: fault("a number was read back"), "PrivateUse1")
own.define("get_npu_format(Tensor self) -> int")
own.define("npu_format_cast(Tensor self, int acl_format) -> Tensor")
own.impl("get_npu_format", lambda tensor: tensor.untyped_storage().format, "PrivateUse1")
own.impl("npu_format_cast", format_cast, "PrivateUse1")

"""A stand-in for one CUDA device, so that the code for GPUs runs where there is none.

Its tensors are CPU tensors whose memory carries a mark. They say that they are on cuda:0, and CUDA's rules
hold for them: they do not mix with CPU tensors, and NumPy cannot read them. Values and gradients are real.
It shows nothing about speed, memory, CUDA's own kernels or several ranks.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from lightning.fabric import accelerators as fabric
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from transformers import modeling_utils
from transformers.integrations import hub_kernels

from hetrlhf.runtime import private

CUDA = torch.device("cuda", 0)
_ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_TAKE_BOTH_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_WAITING = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
_INDEXING = {"__getitem__", "__setitem__"}


def some_gpu():
    return _real_gpu() if torch.cuda.is_available() else stand_in_gpu()


@contextmanager
def _real_gpu():
    def allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    device, before = SimpleNamespace(), allocations()
    yield device
    device.operations = allocations() - before


@contextmanager
def stand_in_gpu():
    """Inside, hetrlhf and Lightning find one GPU. Yields the device, whose `operations` counts its work."""
    device = _Device()
    autocast, backward = torch.autocast.__init__, torch.autograd._engine_run_backward

    def backward_on_device(*arguments, **options):
        with device:  # recomputed passes must take the same path as before
            return backward(*arguments, **options)

    replaced = {
        # torch's own code would go on to call the driver.
        (torch.cuda, "is_available"): lambda: sys._getframe(1).f_globals["__name__"].startswith("hetrlhf"),
        (torch.cuda, "mem_get_info"): lambda *_: (2**32, 2**32),
        (modeling_utils, "caching_allocator_warmup"): lambda *_: None,
        (private, "flash_attention"): flash_attention,
        (torch.cuda, "is_bf16_supported"): lambda **_: True,
        (torch.cuda, "get_device_capability"): lambda *_, **__: (9, 0),
        (torch.autocast, "__init__"): lambda own, device_type, *a, **k: autocast(own, "cpu", *a, **k),
        (torch.autograd, "_engine_run_backward"): backward_on_device,
        # It notes a saved tensor's device from inside an operation, where the stand-in is not asked.
        (checkpoint, "_allowed_determinism_checks_to_fns"): {
            "default": lambda saved: (saved.shape, saved.dtype)
        },
        (fabric.CUDAAccelerator, "is_available"): staticmethod(lambda: True),
        (CUDAAccelerator, "is_available"): staticmethod(lambda: True),
        (CUDAAccelerator, "auto_device_count"): staticmethod(lambda: 1),
        (CUDAAccelerator, "parse_devices"): staticmethod(lambda _: [0]),
        (hub_kernels, "_kernels_kernelize"): _without_the_hub,
    } | {(CUDAAccelerator, name): lambda *_: None for name in ("setup", "setup_device", "teardown")}
    with ExitStack() as patches:
        # Threads that load weights would not see the stand-in.
        patches.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        for (owner, name), replacement in replaced.items():
            patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield patches.enter_context(device)


def flash_attention(query, key, value, starts, longest, window, scale):
    """What the kernel's documents say: a sequence's last query lines up with its last key."""
    with torch._C.DisableTorchFunction():  # the real kernel reads them without a sync
        lengths = [own.diff().tolist() for own in starts]
    assert longest == tuple(map(max, lengths)) and starts[0].dtype == torch.int32
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    outputs = []
    for q, k, v in zip(query.split(lengths[0]), key.split(lengths[1]), value.split(lengths[1]), strict=True):
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = ((behind < 0) | (behind >= (window or len(k)))).to(q.device)
        logits = scale * torch.einsum("qhd,khd->hqk", q, k)
        outputs.append(torch.einsum("hqk,khd->qhd", logits.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(outputs)


def _without_the_hub(model, device=None, **_):
    if "cuda" in str(device):
        raise ConnectionError("transformers asked the hub for CUDA kernels")


class _Device(TorchFunctionMode):
    operations = 0
    syncs = 0  # the times that the host waits for a value

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if name == "__get__":
            return _attribute(function, arguments[0])
        if name in _WAITING and _is_marked(arguments[0]):
            self.syncs += 1
        if name in ("to", "cpu", "cuda", "type_as"):
            return _moved(name, *arguments, **options)
        if options.get("device") is not None and name != "_parse_to":
            return _made(function, arguments, options)
        tensors = _tensors((*arguments, *options.values()))
        if not any(map(_is_marked, tensors)):
            return function(*arguments, **options)
        self.operations += 1
        _require_allowed(name, arguments, tensors)
        result = function(*arguments, **options)
        if name not in _TAKE_BOTH_DEVICES or _is_marked(tensors[0]):
            for tensor in _tensors(result):
                _mark(tensor)
        return result


def _require_allowed(name, arguments, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    # The gradients that the engine hands to a custom backward have no marks.
    if name in _TAKE_BOTH_DEVICES or torch._C._current_graph_task_id() >= 0:
        return
    if name in _INDEXING and _is_marked(tensors[0]):
        # Indices may be on the CPU, and so may a value that is copied into a plain slice.
        by_tensor = name == "__setitem__" and _tensors(arguments[1])
        tensors = _tensors(arguments[2]) if by_tensor else []
    elif name == "__setitem__" and not _tensors(arguments[1]):
        return
    if any(tensor.ndim and not _is_marked(tensor) for tensor in tensors):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", None)
    if name in _ANSWERS and _is_marked(tensor):
        return _ANSWERS[name]
    value = getter(tensor)
    return _mark(value) if isinstance(value, Tensor) and _is_marked(tensor) else value


def _moved(name, tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        device, dtype = CUDA if _is_marked(arguments[0]) else arguments[0].device, arguments[0].dtype
    elif name == "to":
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    else:
        device, dtype = torch.device(name), None
    marked = _is_marked(tensor) if device is None else device.type == "cuda"
    result = tensor.to("cpu" if marked else device, dtype, copy=copy or marked != _is_marked(tensor))
    return _mark(result) if marked else result


def _made(function, arguments, options):
    """By a function that is told the device."""
    device = torch.device(options["device"])
    result = function(*arguments, **options | {"device": "cpu" if device.type == "cuda" else device})
    if any(result is tensor for tensor in _tensors(arguments)) or function is torch.as_tensor:
        return _moved("to", result, device)
    return _mark(result) if device.type == "cuda" else result


def _tensors(nested):
    found = []
    for part in nested if isinstance(nested, (tuple, list)) else [nested]:
        if isinstance(part, Tensor):
            found.append(part)
        elif isinstance(part, (tuple, list)):
            found += _tensors(part)
    return found


def _is_marked(tensor):
    return hasattr(_memory(tensor), "on_stand_in")


def _mark(tensor):
    _memory(tensor).on_stand_in = True
    return tensor


def _memory(tensor):
    """It carries the mark, so that views and parameters share that. A sparse tensor has none of its own."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor

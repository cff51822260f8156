"""A tensor whose device is a GPU, while a CPU tensor inside it does the arithmetic.

So torch's own autocast policy applies, and so do xlm's branches for the device. It refuses what a
GPU refuses, and records what a GPU pays for. It cannot show a kernel's bugs, speed or asynchrony.
"""

import functools
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._C import DispatchKey

aten = torch.ops.aten
CPU = torch.device("cpu")

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs the result of these, or its size.
_READING = {
    aten._local_scalar_dense, aten._unique2, aten.allclose, aten.bincount, aten.equal,
    aten.is_nonzero, aten.item, aten.masked_select, aten.nonzero,
}  # fmt: skip
# Like the pointwise operations, these take a CPU tensor that has no axes as a number.
_TAKING_NUMBERS = {
    aten._foreach_add_, aten._foreach_div_, aten._foreach_mul_, aten.fill_, aten.index_fill_,
    aten.masked_fill, aten.masked_fill_, aten.where,
}  # fmt: skip
_SOFTMAXES = {aten._softmax, aten._log_softmax}
_SOFTMAX_GRADIENTS = {aten._softmax_backward_data, aten._log_softmax_backward_data}
_PRODUCTS = {aten.addmm, aten.baddbmm, aten.bmm, aten.mm}
# These only allocate, fill or copy memory, and so are not counted among the graphs.
_MOVING = {
    aten._to_copy, aten._unsafe_view, aten.clone, aten.copy_, aten.empty_like, aten.fill_,
    aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_zeros, aten.slice_backward,
    aten.zero_, aten.zeros_like,
}  # fmt: skip


@dataclass
class Usage:
    """What has been asked of the card."""

    syncs: Counter = field(default_factory=Counter)  # waits of the host, by xlm's line of code
    graphs: set = field(default_factory=set)  # operations with their shapes, as MPS keeps them
    cudnn_plans: set = field(default_factory=set)  # the shapes that cuDNN's attention has seen
    emptied_caches: int = 0
    largest_tensor: int = 0  # in bytes
    most_bytes: float = float("inf")  # A larger tensor runs out of memory.

    def reset(self):
        vars(self).update(vars(Usage()))


usage = Usage()


class OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    card = None  # the device, which `cards.install` sets

    @staticmethod
    def __new__(cls, values):
        if cls.card.type == "mps" and values.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        _allocate(values.untyped_storage().nbytes())
        with torch.inference_mode(values.is_inference()):
            self = Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=cls.card,
            )
        self.on_cpu = values
        return self

    def __repr__(self):
        return f"OnCard({self.on_cpu!r})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        raise TypeError("a tensor on the card is being stored, so loading it would need a card")

    def __deepcopy__(self, memo):
        copy = OnCard(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, new):
        Tensor.data.__set__(self, new)
        self.on_cpu = new.on_cpu

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(operation):  # Under inference_mode, these arrive whole.
            # A view has been recorded as one already, and must not be so again.
            with torch._C._SetExcludeDispatchKeyGuard(
                DispatchKey.ADInplaceOrView, operation.is_view
            ):
                return operation._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        tensors = _tensors_in([*args, *kwargs.values()])
        _check_devices(operation, args, tensors)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{cls.card.type}' generator but found 'cpu'")
        leaves_card = (kwargs.get("device") or cls.card).type == "cpu"
        if (leaves_card and operation.overloadpacket is aten._to_copy) or _waits(operation, args):
            usage.syncs[_line_of_xlm()] += 1
        if not operation.is_view and operation.overloadpacket not in _MOVING:
            usage.graphs.add((operation, *[tensor.shape for tensor in tensors]))

        plain_kwargs = {name: _mapped(_unwrapped, value) for name, value in kwargs.items()}
        if "device" in kwargs:
            plain_kwargs["device"] = CPU
        result = _compute(operation, _mapped(_unwrapped, args), plain_kwargs)
        if leaves_card:
            return result
        written = tensors if operation._schema.is_mutable else []
        return _mapped(functools.partial(_wrapped, written), result)


def _allocate(size):
    usage.largest_tensor = max(usage.largest_tensor, size)
    if size <= usage.most_bytes:
        return
    if OnCard.card.type == "mps":
        raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size} bytes.")
    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


@functools.cache
def _is_composite(operation):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(operation.name(), "CompositeImplicitAutograd")


def _mapped(function, value):
    """Apply `function` to each tensor in nested lists. torch's `tree_map` takes far longer."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return value


def _tensors_in(values):
    tensors = []
    _mapped(tensors.append, values)
    return tensors


def _unwrapped(tensor):
    return tensor.on_cpu if isinstance(tensor, OnCard) else tensor


def _wrapped(arguments, result):
    """Put `result` on the card. If it is one of the `arguments`, written in place, return that."""
    for argument in arguments:
        if _unwrapped(argument) is not result:
            continue
        if (argument.shape, argument.stride()) != (result.shape, result.stride()):
            with torch.no_grad():
                argument.data = OnCard(result)
        return argument
    return OnCard(result)


def _check_devices(operation, args, tensors):
    """Raise if a tensor on the CPU is used where torch wants one on the card."""
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnCard)]
    family = operation.overloadpacket
    if not on_host or family is aten.copy_:
        return
    if family in _INDEXING:
        if not isinstance(args[0], OnCard):
            raise RuntimeError("indices should be on the same device as the indexed tensor (cpu)")
        indices = {id(index) for index in args[1]}
        on_host = [tensor for tensor in on_host if tensor.dim() and id(tensor) not in indices]
    elif family in _TAKING_NUMBERS or torch.Tag.pointwise in operation.tags:
        written = args[0] if operation._schema.is_mutable else None
        on_host = [tensor for tensor in on_host if tensor.dim() or tensor is written]
    if on_host:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} found "
            f"{OnCard.card} and cpu"
        )


def _waits(operation, args):
    """Whether the host would wait here until the card has done all its work."""
    family = operation.overloadpacket
    if family in _INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in _tensors_in(args[1]))
    if family is aten.copy_:
        target, source, *is_non_blocking = args
        return target.device != source.device and not any(is_non_blocking)
    return family in _READING


def _line_of_xlm():
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("xlm."):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside xlm"


def _compute(operation, args, kwargs):
    """Run an operation on the CPU, also in the forms that only a GPU has."""
    family = operation.overloadpacket
    if family in _SOFTMAXES and args[2]:  # from 16 bits to 32
        return operation(args[0].float(), args[1], False)
    if family in _SOFTMAX_GRADIENTS:
        gradient, output, axis, input_dtype = args
        return operation(gradient, output, axis, gradient.dtype).to(input_dtype)
    if family in _PRODUCTS and "out" not in kwargs:
        dtypes = {tensor.dtype for tensor in _tensors_in(args)}
        if dtypes in ({torch.bfloat16}, {torch.float16}):
            # A GPU also adds up in float32, and most CPUs multiply 16 bits very slowly.
            return operation(*_mapped(Tensor.float, args), **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)

"""The C kernels of this folder, for Linux on x86 with gcc: compiled once, and kept in the cache.

They only make things faster. Each caller has the same arithmetic in torch, for everywhere else.
"""

import ctypes
import functools
import logging
import platform
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from xlm.data.cache import Cache
from xlm.errors import StorageError
from xlm.nn.device import has_bfloat16

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
# gcc's OpenMP threads are also torch's.
_COMMAND = ["gcc", "-O2", "-ftree-vectorize", "-fno-math-errno", "-fopenmp"]
_COMMAND += ["-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-Bsymbolic"]
# By torch's name for the CPU. Not -march=native, since machines may share a cache.
_INSTRUCTIONS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}
_LANES = {"AVX2": 8, "AVX512": 16}
_ACCUMULATE = 1
_BFLOAT16 = 2

_are_enabled = True


@functools.cache
def library() -> ctypes.CDLL | None:
    """Return the compiled kernels, or None where they cannot be built."""
    capability = torch.backends.cpu.get_cpu_capability()
    if sys.platform != "linux" or capability not in _INSTRUCTIONS:
        return None
    command = _COMMAND + _INSTRUCTIONS[capability]
    if has_bfloat16(torch.device("cpu")):
        command.append("-mavx512bf16")

    def build(folder: Path) -> None:
        sources = [str(path) for path in sorted(_FOLDER.glob("*.c"))]
        words = [*command, *sources, "-o", str(folder / "kernels.so"), "-lm"]
        subprocess.run(words, check=True, capture_output=True, stdin=subprocess.DEVNULL)

    try:
        sources = [path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.[ch]"))]
        folder = Cache().entry("kernel", [command, sources, platform.libc_ver()], build)
        return ctypes.CDLL(str(folder / "kernels.so"))
    except (OSError, StorageError, subprocess.CalledProcessError) as error:
        log.debug("Running without the compiled kernels: %s", error)
        return None


@functools.cache
def lanes() -> int:
    """Return how many floats a vector of the kernels holds."""
    return _LANES[torch.backends.cpu.get_cpu_capability()]


def are_plain_floats(*tensors: Tensor) -> bool:
    """Whether these are ordinary float32 tensors on the CPU, and no compiler is tracing them."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        # A subclass, such as a quantized or a sharded weight, keeps its numbers in its own way.
        if type(tensor) not in (Tensor, nn.Parameter):
            return False
        if not tensor.is_cpu or tensor.dtype != torch.float32 or not tensor.numel():
            return False
    # Nor could torch.jit.trace, vmap or a FLOP counter follow the work into C.
    return not (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def can_take(*tensors: Tensor) -> bool:
    return _are_enabled and are_plain_floats(*tensors) and library() is not None


def set_enabled(are_enabled: bool) -> None:
    """`xlm.nn.stock` turns the kernels off if an edit of the model's code would be lost on them."""
    global _are_enabled
    _are_enabled = are_enabled


def product_mode(rounded: bool, *, accumulates: bool = False) -> int:
    """Return vectors.h's number for a product in bfloat16 or float32, that adds or overwrites."""
    mode = _BFLOAT16 if rounded else 0
    if accumulates:
        mode |= _ACCUMULATE
    return mode


def call(name: str, *arguments: object) -> None:
    """Run a kernel on torch's threads. C checks no shapes or strides, so the caller must.

    An argument is a tensor, an int, a float, a structure or array of ctypes, or None.
    """
    passed: list[object] = [ctypes.c_long(torch.get_num_threads())]
    for argument in arguments:
        if type(argument) is int:
            passed.append(ctypes.c_long(argument))
        elif type(argument) is float:
            passed.append(ctypes.c_float(argument))
        elif isinstance(argument, Tensor):
            passed.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, ctypes.Structure):
            passed.append(ctypes.byref(argument))
        else:
            passed.append(argument)
    getattr(library(), name)(*passed)

"""Choosing the device and the mixed-precision type."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from xlm.errors import OptionError, warn


def pick_device(name: str = "auto", *, require_gpu: bool = False) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", name):
        raise OptionError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if require_gpu and name == "cpu":
        raise OptionError("--gpu and --device cpu contradict each other. Leave one out.")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus or require_gpu else "cpu") if name == "auto" else name)
    found = int(torch.backends.mps.is_available()) if device.type == "mps" else gpus
    if device.type != "cpu" and (device.index or 0) >= found:
        asked = "--gpu" if name == "auto" else f"--device {name}"
        raise OptionError(
            f"{asked} needs {'an Apple' if device.type == 'mps' else 'a'} GPU, and torch "
            f"{torch.__version__} finds {found or 'none'} here. "
            "Leave the flag out to use what there is."
        )
    if device.type != "cuda":
        return device
    from xlm.nn.cards import has_kernels

    if not has_kernels(device):
        fault = f"torch {torch.__version__} has no kernels for the {describe_device(device)}"
        advice = "Install a torch that is built for an older CUDA"
        if name != "auto" or require_gpu:
            raise OptionError(f"{fault}. {advice}, or use --device cpu.")
        warn(f"{fault}, so this runs on the CPU. {advice}")
        return torch.device("cpu")
    return device


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16(device):
        raise OptionError("this GPU has no bfloat16. Use --precision auto or float16.")
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_bfloat16(device) else torch.float16


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return "mps" if device.type == "mps" else f"cpu ({threads} thread{'s' * (threads > 1)})"


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On a GPU, make it the current device and let float32 matrix multiplications use TF32."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            with suppress(RuntimeError):  # raised if the user has set `fp32_precision`, which wins
                before = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("high")
            # cuDNN's attention would build a plan for each shape; flash attention needs none.
            cuda = torch.backends.cuda
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        yield

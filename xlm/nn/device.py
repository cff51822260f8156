"""Choosing where, and in what precision, the model runs."""

import re

import torch

from xlm.errors import OptionError


def pick_device(name: str = "auto", *, require_gpu: bool = False) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise OptionError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if require_gpu and name == "cpu":
        raise OptionError("--gpu and --device cpu contradict each other. Leave one out.")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus or require_gpu else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        asked = "--gpu" if require_gpu else f"--device {name}"
        raise OptionError(
            f"{asked} needs a GPU, and torch {torch.__version__} finds {gpus or 'none'} here. "
            "Leave the flag out to use what there is."
        )
    return device


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"

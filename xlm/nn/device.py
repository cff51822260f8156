"""Choosing the device and the mixed-precision type, and what a CUDA card can do."""

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from xlm.errors import OptionError, warn

# Peak TFLOP/s of dense 16-bit matrix multiplication with float32 accumulation, by GPU name.
# The first entry whose words are all in the name is used, so the longer names come first.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "V100 PCIe": 112,
    "V100": 125,
    "T4": 65,
}


def pick_device(name: str = "auto", *, require_gpu: bool = False) -> torch.device:
    """Return the device that --device names. `auto` is a GPU if there is one that torch can use."""
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", name):
        raise OptionError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if require_gpu and name == "cpu":
        raise OptionError("--gpu and --device cpu contradict each other. Leave one out.")

    if name != "auto":
        device = torch.device(name)
    elif require_gpu or _gpu_count("cuda"):
        device = torch.device("cuda")
    else:
        device = torch.device("cpu")
    if device.type != "cpu":
        _check_gpu_exists(device, flag="--gpu" if name == "auto" else f"--device {name}")

    if device.type == "cuda" and not _has_kernels(device):
        fault = f"torch {torch.__version__} has no kernels for the {describe_device(device)}"
        advice = "Install a torch that is built for an older CUDA"
        if name != "auto" or require_gpu:
            raise OptionError(f"{fault}. {advice}, or use --device cpu.")
        warn(f"{fault}, so this runs on the CPU. {advice}")
        return torch.device("cpu")
    return device


def _gpu_count(device_type: str) -> int:
    if device_type == "mps":
        return 1 if torch.backends.mps.is_available() else 0
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _check_gpu_exists(device: torch.device, flag: str) -> None:
    count = _gpu_count(device.type)
    if (device.index or 0) >= count:
        gpu = "an Apple GPU" if device.type == "mps" else "a GPU"
        raise OptionError(
            f"{flag} needs {gpu}, and torch {torch.__version__} finds {count or 'none'} here. "
            "Leave the flag out to use what there is."
        )


def _has_kernels(device: torch.device) -> bool:
    """Whether this build of torch has code that the CUDA card can run."""
    card_major, card_minor = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:
        return True  # ROCm names its targets in another form.
    for kind, major, minor in targets:
        if (int(major), int(minor)) > (card_major, card_minor):
            continue
        # PTX ("compute") runs on any later card, and machine code ("sm") within its generation.
        if kind == "compute" or int(major) == card_major:
            return True
    return False


def peak_rate(card: str) -> float | None:
    """Return the 16-bit FLOP/s of the GPU with this name, or None if they are not known."""
    words = set(re.findall(r"\w+", card.upper()))
    if "MIG" in words:
        return None  # This is a slice of a card.
    for name, teraflops in _PEAK_TFLOPS.items():
        if words.issuperset(name.upper().split()):
            return 1e12 * teraflops
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16 products. Emulating them is very slow."""
    if device.type == "cpu":
        return _cpu_has_bfloat16()
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):  # torch answers for the current card.
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


@functools.cache
def _cpu_has_bfloat16() -> bool:
    # torch's name for the CPU follows ATEN_CPU_CAPABILITY, so that also turns bfloat16 off.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.cpu._is_avx512_bf16_supported()


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    """Return the type that --precision names. `auto` is 16 bits where those are faster."""
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16(device):
        raise OptionError("this GPU has no bfloat16. Use --precision auto or float16.")
    if name == "auto-gpu" and device.type == "cpu":
        return torch.float32
    if name not in ("auto", "auto-gpu"):
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "mps":
        return "mps"
    threads = torch.get_num_threads()
    return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On a GPU, make it the current device and let float32 matrix multiplications use TF32."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # torch raises an error if the user has set `fp32_precision`. Their choice then stays.
            with suppress(RuntimeError):
                previous = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, previous)
                torch.set_float32_matmul_precision("high")
            stack.enter_context(without_cudnn_attention())
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """An H100 prefers it in 16 bits, but it builds a plan for each shape. The others need none."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)

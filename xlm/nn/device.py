"""Choosing the device and the mixed-precision type."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from xlm.errors import OptionError, warn

# Peak TFLOP/s of dense 16-bit matrix multiplication with float32 accumulation, by GPU name.
# The first entry whose words are all in the name is used.
_PEAK_TFLOPS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "GH200": 989, "H100 PCIe": 756, "H100 NVL": 835,
    "H100": 989, "A100": 312, "L40S": 362, "A40": 150, "A10": 125, "L4": 121, "V100 PCIe": 112,
    "V100": 125, "T4": 65,
}  # fmt: skip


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
    if device.type == "cuda" and not _has_kernels(device):
        fault = f"torch {torch.__version__} has no kernels for the {describe_device(device)}"
        advice = "Install a torch that is built for an older CUDA"
        if name != "auto" or require_gpu:
            raise OptionError(f"{fault}. {advice}, or use --device cpu.")
        warn(f"{fault}, so this runs on the CPU. {advice}")
        return torch.device("cpu")
    return device


def _has_kernels(device: torch.device) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # ROCm's names are of another form
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in built
    )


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


def peak_rate(card: str) -> float | None:
    words = set(re.findall(r"\w+", card.upper()))
    fitting = (rate for name, rate in _PEAK_TFLOPS.items() if {*name.upper().split()} <= words)
    return None if "MIG" in words else next((1e12 * rate for rate in fitting), None)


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

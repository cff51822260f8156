"""What a CUDA card can do: its peak rate, and whether this torch is built for it."""

import re

import torch

# Peak TFLOP/s of dense 16-bit matrix multiplication with float32 accumulation, by GPU name.
# The first entry whose words are all in the name is used.
_PEAK_TFLOPS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "GH200": 989, "H100 PCIe": 756, "H100 NVL": 835,
    "H100": 989, "A100": 312, "L40S": 362, "A40": 150, "A10": 125, "L4": 121, "V100 PCIe": 112,
    "V100": 125, "T4": 65,
}  # fmt: skip


def peak_rate(card: str) -> float | None:
    words = set(re.findall(r"\w+", card.upper()))
    fitting = (rate for name, rate in _PEAK_TFLOPS.items() if {*name.upper().split()} <= words)
    return None if "MIG" in words else next((1e12 * rate for rate in fitting), None)


def has_kernels(device: torch.device) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # ROCm's names are of another form
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in built
    )

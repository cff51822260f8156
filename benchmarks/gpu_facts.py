"""Print the versions and the GPU as JSON, for `benchmarks.gpu`. A broken driver may crash this."""

import importlib.metadata
import json
import platform
import shutil
import subprocess

import torch

import xlm
from xlm.nn.device import has_bfloat16

_PACKAGES = ("triton", "transformers", "sentencepiece", "protobuf", "numpy")


def facts() -> dict[str, object]:
    known: dict[str, object] = {
        "xlm": xlm.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "torch": torch.__version__,
    }
    for package in _PACKAGES:
        try:
            known[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            known[package] = "not installed"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        versions = subprocess.run(query, capture_output=True, text=True).stdout
        known["driver"] = versions.partition("\n")[0]

    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        known["device"] = "cuda"
        known["card"] = card.name
        known["cards"] = torch.cuda.device_count()
        known["capability"] = f"{card.major}.{card.minor}"
        known["gigabytes"] = round(card.total_memory / 1e9)
        known["bfloat16"] = has_bfloat16(torch.device("cuda"))
        known["CUDA"] = torch.version.cuda
        known["cuDNN"] = torch.backends.cudnn.version()
    elif torch.backends.mps.is_available():
        known["device"] = "mps"
        known["card"] = torch.backends.mps.get_name()
        known["gigabytes"] = round(torch.mps.recommended_max_memory() / 1e9)
    return known


if __name__ == "__main__":
    print(json.dumps(facts()))

"""Inference in 16 bits.

Only the blocks' matrices and products are rounded, as in mixed-precision training. The embeddings,
norms, residual stream and logits stay float32, so whatever reads them needs no change.
"""

import torch
from torch import nn

from xlm.config import TrainOptions
from xlm.nn.device import pick_precision, without_cudnn_attention
from xlm.nn.stock import EquivalentForward
from xlm.tasks.multitask import MultiTaskModel


def inference_type(name: str, device: torch.device) -> torch.dtype:
    """Return the type that --precision names, or that `auto` takes on `device`."""
    name = TrainOptions.declared()["precision"].convert(name)
    if name == "auto":
        name = "auto-gpu"  # A CPU has its fast decoding step in float32.
    return pick_precision(name, device)


def in_precision(
    network: MultiTaskModel, dtype: torch.dtype, device: torch.device
) -> MultiTaskModel:
    """Round `network` in place, and then move it, so that `device` never holds it in float32."""
    if dtype != torch.float32:
        for block in network.transformer.layers:
            _round_block(block, dtype, device)
    return network.to(device).eval()


def _round_block(block: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    if "forward" in vars(block):  # It has been rounded already, or has a researcher's `forward`.
        return
    for parameter in block.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.to(dtype)
    forward = torch.autocast(device.type, dtype)(block.forward)
    if device.type == "cuda":
        forward = without_cudnn_attention()(forward)
    EquivalentForward.install(block, forward)

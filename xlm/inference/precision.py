"""Inference in 16 bits.

Only the blocks' matrices and products are rounded, as in mixed-precision training. The embeddings,
norms, residual stream and logits stay float32, so whatever reads them needs no change.
"""

import torch

from xlm.config import TrainOptions
from xlm.nn.device import pick_precision
from xlm.nn.stock import EquivalentForward
from xlm.tasks.multitask import MultiTaskModel


def inference_type(name: str, device: torch.device) -> torch.dtype:
    return pick_precision(TrainOptions.declared()["precision"].convert(name), device)


def in_precision(
    network: MultiTaskModel, dtype: torch.dtype, device: torch.device
) -> MultiTaskModel:
    """Round `network` in place, and then move it, so that `device` never holds it in float32."""
    for block in network.transformer.layers if dtype != torch.float32 else ():
        if "forward" not in vars(block):
            for matrix in (each for each in block.parameters() if each.dim() == 2):
                matrix.data = matrix.data.to(dtype)
            mixed = torch.autocast(device.type, dtype)
            EquivalentForward.install(block, mixed(block.forward))
    return network.to(device).eval()

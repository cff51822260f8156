"""Starting the embeddings from a file of word vectors."""

import numpy as np
import torch

from xlm.data.vectors import VectorFile
from xlm.errors import DataError
from xlm.tasks.network import Network


@torch.no_grad()
def start_from_vectors(network: Network, file: VectorFile) -> str:
    """Fit the vectors to the model's width and scale, keeping their geometry; say what was done."""
    found = file.read(network.tokenizer)
    if not found:
        raise DataError(f"{file.path} has no vector for any word of the vocabulary.")
    vectors = torch.from_numpy(np.stack(list(found.values())))
    config = network.transformer.config
    fitting = ""
    if file.width > config.embed_dim:
        axes = torch.linalg.eigh(vectors.T @ vectors).eigenvectors  # least important first
        vectors = vectors @ axes[:, -config.embed_dim :]
        fitting = f", projected to {config.embed_dim} dimensions"
    elif file.width < config.embed_dim:
        vectors = torch.nn.functional.pad(vectors, (0, config.embed_dim - file.width))
        fitting = f", padded to {config.embed_dim} dimensions"
    scale = config.embed_std / vectors.square().mean().sqrt().clamp(min=1e-12)
    shared = config.embed_std  # as in all first embeddings, whose attention relies on it
    network.transformer.embedding.weight[list(found)] = vectors * scale + shared
    words = len(network.tokenizer) - len(network.tokenizer.controls)
    return f"{len(found):,} of {words:,} words start from {file.path} (rescaled{fitting})"

"""--embed-path: initializing the embeddings from GloVe, word2vec or fastText text files."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from xlm.data.files import find_files, read_lines
from xlm.errors import DataError
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.splitters import lower_case
from xlm.text.tokenizer import Tokenizer


class VectorFile:
    def __init__(self, name: str, encoding: str | None = None) -> None:
        self.path, *others = find_files(name)
        if others or Path(name).is_dir():
            raise DataError(f"--embed-path {name} must be one file.")
        self._encoding = encoding
        head = list(itertools.islice(self._rows(), 2))
        fields = head[0][1] if head else []
        # word2vec and fastText begin with the number of words and the width.
        is_header = len(fields) == 2 and all(map(str.isdecimal, fields))
        self._promised = int(fields[0]) if is_header else None
        self.width = int(fields[1]) if is_header else len(fields) - 1
        if self.width < 1 or len(head) <= is_header:
            raise DataError(f"{self.path} holds no vectors. Each line is a word and its numbers.")
        self._parse(*head[is_header])

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(read_lines(self.path, self._encoding), start=1):
            # Not str.split(): a word can be, or hold, a no-break space.
            if fields := list(filter(None, line.replace("\t", " ").split(" "))):
                yield number, fields

    def _parse(self, number: int, fields: list[str]) -> NDArray[np.float32]:
        try:
            vector = np.array(fields[1:][-self.width :], np.float32)
        except ValueError:
            vector = np.zeros(0, np.float32)
        too_many = len(fields) > self.width + 1 and _is_fraction(fields[-self.width - 1])
        if len(vector) != self.width or too_many or not np.isfinite(vector).all():
            raise DataError(
                f"{self.path}, line {number}: expected a word and {self.width} finite numbers, "
                "separated by spaces, as in GloVe's and fastText's text files."
            )
        return vector

    def read(self, tokenizer: Tokenizer) -> dict[int, NDArray[np.float32]]:
        """Return the vectors by token id. An exact match is preferred to a capitalised form."""
        controls = set(tokenizer.controls.values())
        ids = {token: i for i, token in enumerate(tokenizer.tokens) if i not in controls}
        exact: dict[int, NDArray[np.float32]] = {}
        cased: dict[int, NDArray[np.float32]] = {}
        rows, capitals = 0, getattr(tokenizer.splitter, "capitals", "")
        for number, fields in itertools.islice(self._rows(), self._promised is not None, None):
            rows += 1
            word = fields[0]
            found, token = (exact, word) if word in ids else (cased, lower_case(word, capitals))
            if len(fields) != self.width + 1:
                self._parse(number, fields)  # a phrase, which is skipped, or a corrupt line
            elif token in ids and ids[token] not in found:
                found[ids[token]] = self._parse(number, fields)
        if self._promised is not None and rows < self._promised:
            raise DataError(
                f"{self.path} is cut short: it has {rows:,} of the {self._promised:,} vectors "
                "that its first line promises. Fetch it again, or correct that line."
            )
        return cased | exact

    @torch.no_grad()
    def initialize(self, network: MultiTaskModel) -> str:
        """Copy the vectors, resized and rescaled, into the embedding matrix. Return a note."""
        found = self.read(network.tokenizer)
        if not found:
            raise DataError(f"{self.path} has no vector for any word of the vocabulary.")
        vectors = torch.from_numpy(np.stack(list(found.values())))
        config = network.transformer.config
        fitting = ""
        if self.width > config.embed_dim:
            axes = torch.linalg.eigh(vectors.T @ vectors).eigenvectors  # least important first
            vectors = vectors @ axes[:, -config.embed_dim :]
            fitting = f", projected to {config.embed_dim} dimensions"
        elif self.width < config.embed_dim:
            vectors = torch.nn.functional.pad(vectors, (0, config.embed_dim - self.width))
            fitting = f", padded to {config.embed_dim} dimensions"
        scale = config.embed_std / vectors.square().mean().sqrt().clamp(min=1e-12)
        shared = config.embed_std  # the default initialization's mean, which attention relies on
        network.transformer.embedding.weight[list(found)] = vectors * scale + shared
        words = len(network.tokenizer) - len(network.tokenizer.controls)
        return f"{len(found):,} of {words:,} words start from {self.path} (rescaled{fitting})"


def _is_fraction(field: str) -> bool:
    return "." in field and field.lstrip("-").replace(".", "", 1).isdecimal()

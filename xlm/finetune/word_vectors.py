"""--embed-path: initializing the embeddings from GloVe, word2vec or fastText text files."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from xlm.data.files import read_lines
from xlm.data.sniff import sniff_text
from xlm.errors import DataError
from xlm.paths import find_files
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.splitters import Words, lower_case
from xlm.text.tokenizer import Tokenizer

Vector = NDArray[np.float32]


class VectorFile:
    """A text file with a word and its numbers on each line."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        """Read only the first lines, to learn the `width` and to refuse a wrong file early."""
        paths = find_files(name)
        if len(paths) > 1 or Path(name).is_dir():
            raise DataError(f"--embed-path {name} must be one file.")
        self.path = paths[0]
        self._encoding = encoding
        self._promised_count: int | None = None  # of vectors, if the file has a header
        self.width = 0

        first_rows = list(itertools.islice(self._rows(), 2))
        if first_rows:
            _, fields = first_rows[0]
            # word2vec and fastText begin with the number of words and the width; GloVe does not.
            if len(fields) == 2 and fields[0].isdecimal() and fields[1].isdecimal():
                self._promised_count = int(fields[0])
                self.width = int(fields[1])
                del first_rows[0]
            else:
                self.width = len(fields) - 1
        if self.width < 1 or not first_rows:
            raise DataError(f"{self.path} holds no vectors. Each line is a word and its numbers.")
        line_number, fields = first_rows[0]
        self._parse(line_number, fields)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the fields of each line that is not blank."""
        layout = sniff_text(self.path, self._encoding)
        for line_number, line in enumerate(read_lines(self.path, layout), start=1):
            # str.split() would be wrong: a word can be, or hold, a no-break space.
            fields = list(filter(None, line.replace("\t", " ").split(" ")))
            if fields:
                yield line_number, fields

    def _parse(self, line_number: int, fields: list[str]) -> Vector:
        """Return the vector that ends a line. What precedes it may be a phrase of several words."""
        try:
            vector = np.array(fields[1:][-self.width :], np.float32)
        except ValueError:
            raise self._malformed(line_number) from None
        if len(vector) != self.width or not np.isfinite(vector).all():
            raise self._malformed(line_number)
        # A "phrase" that ends in a fraction is really a word with too many numbers.
        if len(fields) > self.width + 1 and _is_fraction(fields[-self.width - 1]):
            raise self._malformed(line_number)
        return vector

    def _malformed(self, line_number: int) -> DataError:
        return DataError(
            f"{self.path}, line {line_number}: expected a word and {self.width} finite numbers, "
            "separated by spaces, as in GloVe's and fastText's text files."
        )

    def _word_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that have one word and a vector, and check the others."""
        rows = self._rows()
        if self._promised_count is not None:
            next(rows, None)  # Skip the header.
        count = 0
        for line_number, fields in rows:
            count += 1
            if len(fields) == self.width + 1:
                yield line_number, fields
            else:
                # This is a phrase, which is skipped, or a corrupt line, which raises.
                self._parse(line_number, fields)
        if self._promised_count is not None and count < self._promised_count:
            raise DataError(
                f"{self.path} is cut short: it has {count:,} of the {self._promised_count:,} "
                "vectors that its first line promises. Fetch it again, or correct that line."
            )

    def read(self, tokenizer: Tokenizer) -> dict[int, Vector]:
        """Return the vectors by token id. An exact match is preferred to one in another case."""
        special_ids = set(tokenizer.controls.values())
        id_of = {token: i for i, token in enumerate(tokenizer.tokens) if i not in special_ids}
        capitals = tokenizer.splitter.capitals if isinstance(tokenizer.splitter, Words) else ""

        ids_by_lower_case: dict[str, list[int]] = {}
        for token, token_id in id_of.items():
            ids_by_lower_case.setdefault(lower_case(token, capitals), []).append(token_id)

        exact: dict[int, Vector] = {}
        in_other_case: dict[int, Vector] = {}
        for line_number, fields in self._word_rows():
            word = fields[0]
            # These files list frequent words first, so the first match has the best vector.
            for token_id in ids_by_lower_case.get(lower_case(word, capitals), ()):
                matches = exact if token_id == id_of.get(word) else in_other_case
                if token_id not in matches:
                    matches[token_id] = self._parse(line_number, fields)
        return in_other_case | exact

    @torch.no_grad()
    def initialize(self, network: MultiTaskModel) -> str:
        """Copy the vectors, resized and rescaled, into the embedding matrix. Return a note."""
        vector_of_id = self.read(network.tokenizer)
        if not vector_of_id:
            raise DataError(f"{self.path} has no vector for any word of the vocabulary.")
        vectors = torch.from_numpy(np.stack(list(vector_of_id.values())))  # [words, width]

        config = network.transformer.config
        changes = "rescaled"
        if self.width > config.embed_dim:
            vectors = _project_to_main_axes(vectors, config.embed_dim)
            changes += f", projected to {config.embed_dim} dimensions"
        elif self.width < config.embed_dim:
            vectors = F.pad(vectors, (0, config.embed_dim - self.width))
            changes += f", padded to {config.embed_dim} dimensions"

        # The vectors get the default initialization's spread, and its mean, which attention uses.
        scale = config.embed_std / vectors.square().mean().sqrt().clamp(min=1e-12)
        mean = config.embed_std
        network.transformer.embedding.weight[list(vector_of_id)] = vectors * scale + mean

        words = len(network.tokenizer) - len(network.tokenizer.controls)
        return f"{len(vector_of_id):,} of {words:,} words start from {self.path} ({changes})"


def _project_to_main_axes(vectors: Tensor, width: int) -> Tensor:
    """Keep the `width` directions along which `vectors` are largest, as a truncated SVD does."""
    axes: Tensor = torch.linalg.eigh(vectors.T @ vectors).eigenvectors  # least important first
    return vectors @ axes[:, -width:]


def _is_fraction(field: str) -> bool:
    return "." in field and field.lstrip("-").replace(".", "", 1).isdecimal()

"""`xlm embed`: from texts to sentence embeddings, a chunk at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from xlm.config import EmbedOptions
from xlm.errors import DataError, OptionError, warn
from xlm.inference.pooling import embedding_task, longest_sentence, sentence_vectors
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

Vectors = NDArray[np.float32]
Kinds = NDArray[np.int32]  # each text's language, as its place in the model's list
_BLANK = -1
_FEWEST = 10  # texts of a language with a mean of its own; fewer may be wrong guesses


class Embedder:
    """Keeps each language's sum, for `finish` to centre by once all texts have been seen."""

    def __init__(self, network: MultiTaskModel, options: EmbedOptions) -> None:
        self._task, self._options = embedding_task(network.by_name.values()), options
        config, self._languages = network.transformer.config, network.languages.names
        if not -config.layers - 1 <= options.layer <= config.layers:
            raise OptionError(
                f"--layer {options.layer}: this model has layers 0 (the embeddings) to "
                f"{config.layers}."
            )
        self._layer, self.width = options.layer % (config.layers + 1), config.embed_dim
        self._sums = np.zeros((len(self._languages), self.width))
        self._counts = np.zeros(len(self._languages), int)

    def __call__(self, texts: Sequence[str]) -> tuple[Vectors, Kinds]:
        task, layers = self._task, range(self._layer, self._layer + 1)
        rows = [
            task.tokenizer.encode(checked(text).strip(), continued=task.continues_line)
            for text in texts
        ]
        if max(map(len, rows), default=0) > (longest := longest_sentence(task)):
            warn(f"a text has over {longest} tokens, and the rest of it is not read")
        kinds = np.array([self._kind(ids) for ids in rows], np.int32)
        vectors = np.zeros((len(rows), self.width), np.float32)
        for kind in {*kinds.tolist()} - {_BLANK}:
            places = np.flatnonzero(kinds == kind)
            some, language = [rows[place] for place in places], self._languages[kind]
            found = sentence_vectors(task, some, language, layers, self._options.batch_size)
            vectors[places] = found[0].numpy()
            self._sums[kind] += vectors[places].sum(0, np.float64)
            self._counts[kind] += len(places)
        return vectors, kinds

    def _kind(self, ids: list[int]) -> int:
        if not ids:
            return _BLANK
        if self._options.center and not self._options.lang:
            return self._languages.index(self._task.languages.guess(ids))
        return self._languages.index(self._task.input_language(ids, self._options))

    def finish(self, vectors: Vectors, kinds: Kinds) -> Vectors:
        if not self._options.center or not self._counts.any():
            return vectors
        if self._counts.sum() == 1:
            raise DataError("centring one text would leave nothing of it. Give more, or omit it.")
        means = self._sums / np.maximum(self._counts, 1)[:, None]
        commonest, is_rare = self._counts.argmax(), self._counts < _FEWEST
        is_rare[commonest] = True
        means[is_rare] = self._sums[is_rare].sum(0) / self._counts[is_rare].sum()
        return np.asarray(vectors - means[kinds] * (kinds != _BLANK)[:, None], np.float32)


class RowsOnDisk:
    """Vectors that may not fit in memory. They are written to a file, and only then mapped:
    writing through a mapping would crash on a full disk, with no message.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self._file, self._width = tempfile.TemporaryFile(dir=folder), width  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, vectors: Vectors | Kinds) -> None:
        self._file.write(vectors.astype("<f4").tobytes())

    def array(self) -> Vectors:
        self._file.flush()
        rows = np.memmap(self._file, "<f4", "r+") if self._file.tell() else np.zeros(0, "<f4")
        return rows.reshape(-1, self._width)


def save_array(file: BinaryIO, array: Vectors) -> None:
    # Given a real file, NumPy would seek in it, which a pipe cannot, and would hide a full disk.
    np.save(SimpleNamespace(write=file.write), array)

"""`xlm embed`: from texts to sentence embeddings, a chunk at a time."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from xlm.config import EmbedOptions
from xlm.errors import DataError
from xlm.inference.pooling import embedding_task, layer_index, sentence_vectors
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

Vectors = NDArray[np.float32]  # [rows, dim]
LanguageIds = NDArray[np.int32]  # each row's language, as an index into the model's languages

_BLANK = -1  # the language id of an empty text, whose vector stays zero
_ROWS_AT_ONCE = 2048  # enough to sort into batches of similar length, and a few megabytes
_MIN_TEXTS = 10  # for a language to get its own mean; fewer may just be misidentified


class Embedder:
    """Computes sentence embeddings, and each language's mean for `finish` to subtract."""

    def __init__(self, network: MultiTaskModel, options: EmbedOptions) -> None:
        config = network.transformer.config
        layer = layer_index(options.layer, config.layers)
        self.width = config.embed_dim
        self._task = embedding_task(network.by_name.values())
        self._options = options
        self._layers = range(layer, layer + 1)
        self._languages = network.languages.names
        # By language, over all calls so far.
        self._sums = np.zeros((len(self._languages), self.width))
        self._counts = np.zeros(len(self._languages), int)

    def __call__(self, texts: Sequence[str]) -> tuple[Vectors, LanguageIds]:
        """Return the texts' vectors, not yet centred, and their languages."""
        task = self._task
        continued = task.layout.continues_line
        rows = [task.tokenizer.encode(checked(text).strip(), continued=continued) for text in texts]
        language_ids = np.array([self._language_id(ids) for ids in rows], np.int32)
        vectors = np.zeros((len(rows), self.width), np.float32)
        for language_id in set(language_ids.tolist()) - {_BLANK}:
            indices = np.flatnonzero(language_ids == language_id)
            group = [rows[index] for index in indices]
            language = self._languages[language_id]
            pooled = sentence_vectors(task, group, language, self._layers, self._options.batch_size)
            vectors[indices] = pooled[0].numpy()
        self._add_to_means(vectors, language_ids)
        return vectors, language_ids

    def _language_id(self, ids: list[int]) -> int:
        if not ids:
            return _BLANK
        if self._options.center and not self._options.lang:
            # Centring needs the true language, even if the model has no embedding for it.
            return self._languages.index(self._task.languages.guess(ids))
        return self._languages.index(self._task.layout.input_language(ids, self._options))

    def _add_to_means(self, vectors: Vectors, language_ids: LanguageIds) -> None:
        for language_id in set(language_ids.tolist()) - {_BLANK}:
            in_language = language_ids == language_id
            self._sums[language_id] += vectors[in_language].sum(0, np.float64)
            self._counts[language_id] += np.count_nonzero(in_language)

    def finish(self, vectors: Vectors, language_ids: LanguageIds) -> Vectors:
        """With --center, subtract each language's mean. Call it once all texts are embedded."""
        if not self._options.center or not self._counts.any():
            return vectors
        if self._counts.sum() == 1:
            raise DataError("centring one text would leave nothing of it. Give more, or omit it.")
        means = self._sums / np.maximum(self._counts, 1)[:, None]  # [languages, dim]
        # Rare languages share one mean with the commonest, which their texts are probably in.
        is_pooled = self._counts < _MIN_TEXTS
        is_pooled[self._counts.argmax()] = True
        means[is_pooled] = self._sums[is_pooled].sum(0) / self._counts[is_pooled].sum()

        offsets = means[language_ids]
        offsets[language_ids == _BLANK] = 0
        return np.asarray(vectors - offsets, np.float32)

    def finish_in_place(self, vectors: Vectors, language_ids: LanguageIds) -> None:
        """Finish an array on disk, a part at a time."""
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            vectors[rows] = self.finish(vectors[rows], language_ids[rows])

    def save(self, lines: Iterable[str], file: BinaryIO, scratch: Path) -> int:
        """Write a .npy, and return the number of vectors.

        They wait in the folder `scratch` until the means for centring are known.
        """
        with (
            closing(RowsOnDisk(scratch, self.width)) as vector_rows,
            closing(RowsOnDisk(scratch, 1)) as language_rows,
        ):
            for chunk in chunks_of(lines, _ROWS_AT_ONCE):
                vectors, language_ids = self(chunk)
                vector_rows.append(vectors)
                language_rows.append(language_ids)
            all_vectors = vector_rows.array()
            self.finish_in_place(all_vectors, language_rows.array()[:, 0].astype(np.int32))
            save_array(file, all_vectors)
            return len(all_vectors)


class RowsOnDisk:
    """An appendable, memory-mapped array of float32, for vectors that may not fit in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it)
        self._width = width

    def close(self) -> None:
        self._file.close()

    def append(self, rows: Vectors | LanguageIds) -> None:
        # On a full disk a write raises an error, whereas a mapping would crash.
        self._file.write(rows.astype("<f4").tobytes())

    def array(self) -> Vectors:
        self._file.flush()
        if self._file.tell() == 0:  # An empty file cannot be mapped.
            return np.zeros((0, self._width), "<f4")
        return np.memmap(self._file, "<f4", "r+").reshape(-1, self._width)


def chunks_of(lines: Iterable[str], size: int) -> Iterator[list[str]]:
    unread = iter(lines)
    while True:
        chunk = list(itertools.islice(unread, size))
        if not chunk:
            return
        yield chunk


def save_array(file: BinaryIO, array: Vectors) -> None:
    # Given a real file, NumPy would seek in it, which a pipe cannot, and would hide a full disk.
    np.save(SimpleNamespace(write=file.write), array)

"""`xlm embed`: from texts to sentence embeddings, a chunk at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from xlm.config import EmbedOptions
from xlm.errors import DataError, warn
from xlm.inference.pooling import embedding_task, layer_index, longest_sentence, sentence_vectors
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

Vectors = NDArray[np.float32]
LanguageIds = NDArray[np.int32]  # each text's language, as an index into the model's languages
_BLANK = -1
_ROWS_AT_ONCE = 2048
_MIN_TEXTS = 10  # texts needed for a language to get its own mean; fewer may be misidentified


class Embedder:
    """Computes sentence embeddings, and each language's mean for `finish` to subtract."""

    def __init__(self, network: MultiTaskModel, options: EmbedOptions) -> None:
        self._task, self._options = embedding_task(network.by_name.values()), options
        config, self._languages = network.transformer.config, network.languages.names
        self._layer, self.width = layer_index(options.layer, config.layers), config.embed_dim
        self._sums = np.zeros((len(self._languages), self.width))
        self._counts = np.zeros(len(self._languages), int)

    def __call__(self, texts: Sequence[str]) -> tuple[Vectors, LanguageIds]:
        task, layers = self._task, range(self._layer, self._layer + 1)
        rows = [
            task.tokenizer.encode(checked(text).strip(), continued=task.continues_line)
            for text in texts
        ]
        if max(map(len, rows), default=0) > (longest := longest_sentence(task)):
            warn(f"a text has over {longest} tokens, and the rest of it is not read")
        lang_ids = np.array([self._language_id(ids) for ids in rows], np.int32)
        vectors = np.zeros((len(rows), self.width), np.float32)
        for lang_id in {*lang_ids.tolist()} - {_BLANK}:
            indices = np.flatnonzero(lang_ids == lang_id)
            group, language = [rows[i] for i in indices], self._languages[lang_id]
            found = sentence_vectors(task, group, language, layers, self._options.batch_size)
            vectors[indices] = found[0].numpy()
        return self._counted(vectors, lang_ids)

    def _counted(self, vectors: Vectors, lang_ids: LanguageIds) -> tuple[Vectors, LanguageIds]:
        for lang_id in {*lang_ids.tolist()} - {_BLANK}:
            self._sums[lang_id] += vectors[lang_ids == lang_id].sum(0, np.float64)
            self._counts[lang_id] += (lang_ids == lang_id).sum()
        return vectors, lang_ids

    def _language_id(self, ids: list[int]) -> int:
        if not ids:
            return _BLANK
        if self._options.center and not self._options.lang:
            return self._languages.index(self._task.languages.guess(ids))
        return self._languages.index(self._task.input_language(ids, self._options))

    def finish(self, vectors: Vectors, lang_ids: LanguageIds) -> Vectors:
        if not self._options.center or not self._counts.any():
            return vectors
        if self._counts.sum() == 1:
            raise DataError("centring one text would leave nothing of it. Give more, or omit it.")
        means = self._sums / np.maximum(self._counts, 1)[:, None]
        commonest, is_rare = self._counts.argmax(), self._counts < _MIN_TEXTS
        is_rare[commonest] = True
        means[is_rare] = self._sums[is_rare].sum(0) / self._counts[is_rare].sum()
        return np.asarray(vectors - means[lang_ids] * (lang_ids != _BLANK)[:, None], np.float32)

    def finish_in_place(self, vectors: Vectors, lang_ids: LanguageIds) -> None:
        """Finish an array on disk, a part at a time."""
        for rows in (slice(n, n + _ROWS_AT_ONCE) for n in range(0, len(vectors), _ROWS_AT_ONCE)):
            vectors[rows] = self.finish(vectors[rows], lang_ids[rows])


class RowsOnDisk:
    """An appendable, memory-mapped array for vectors that may not fit in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        self._file, self._width = tempfile.TemporaryFile(dir=folder), width  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, vectors: Vectors | LanguageIds) -> None:
        self._file.write(vectors.astype("<f4").tobytes())  # a mapping would crash on a full disk

    def array(self) -> Vectors:
        self._file.flush()
        rows = np.memmap(self._file, "<f4", "r+") if self._file.tell() else np.zeros(0, "<f4")
        return rows.reshape(-1, self._width)


def save_array(file: BinaryIO, array: Vectors) -> None:
    # Given a real file, NumPy would seek in it, which a pipe cannot, and would hide a full disk.
    np.save(SimpleNamespace(write=file.write), array)

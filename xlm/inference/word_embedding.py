"""`xlm embed --words`: a vector for each word, the mean of its pieces' hidden states."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xlm.inference.embedding import Embedder, LanguageIds, RowsOnDisk, Vectors
from xlm.inference.words import piece_states, split_words
from xlm.text.tokenizer import checked

_LINES_AT_ONCE = 512
_LONGEST_WORD = 100  # characters that are saved: an array of strings is as wide as its longest


class WordEmbedder(Embedder):
    def __call__(self, texts: Sequence[str]) -> tuple[Vectors, LanguageIds]:
        """Return a row for each word of all `texts` in turn. Words are split at spaces."""
        split = split_words(self._task.tokenizer, [checked(text).split() for text in texts])
        of_text = np.array([self._language_id(each.ids) for each in split], np.int32)
        lang_ids = of_text.repeat([len(each.sizes) for each in split])
        vectors = np.zeros((len(lang_ids), self.width), np.float32)
        layers = range(self._layer, self._layer + 1)
        for lang_id in {*lang_ids.tolist()}:
            group = [each for each, own in zip(split, of_text, strict=True) if own == lang_id]
            language, rows = self._languages[lang_id], self._options.batch_size
            states = piece_states(self._task, group, language, layers, rows)
            found = [each.by_word(own)[:, 0] for each, own in zip(group, states, strict=True)]
            vectors[lang_ids == lang_id] = np.concatenate(found)
        return self._counted(vectors, lang_ids)

    def by_text(self, texts: Sequence[str]) -> list[Vectors]:
        ends = np.cumsum([len(checked(text).split()) for text in texts], dtype=int)
        return np.split(self.finish(*self(texts)), ends)[:-1]

    def save(self, lines: Iterable[str], file: BinaryIO, scratch: Path) -> int:
        """Write a .npz, and return the number of words."""
        words: list[str] = []
        sizes: list[int] = []
        languages, unread = [np.zeros(0, np.int32)], iter(lines)
        with closing(RowsOnDisk(scratch, self.width)) as buffer:
            while chunk := list(itertools.islice(unread, _LINES_AT_ONCE)):
                vectors, lang_ids = self(chunk)
                buffer.append(vectors)
                languages.append(lang_ids)
                sizes += [len(line.split()) for line in chunk]
                words += [word[:_LONGEST_WORD] for line in chunk for word in line.split()]
            self.finish_in_place(array := buffer.array(), np.concatenate(languages))
            arrays: dict[str, Any] = {"vectors": array, "words": np.array(words, str)}
            np.savez(file, **arrays, lines=np.arange(len(sizes)).repeat(sizes))
        return len(words)

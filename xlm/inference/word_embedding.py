"""`xlm embed --words`: a vector for each word, the mean of its pieces' hidden states."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np

from xlm.inference.embedding import Embedder, LanguageIds, RowsOnDisk, Vectors, chunks_of
from xlm.inference.words import Pieces, piece_states, split_words
from xlm.text.tokenizer import checked

_LINES_AT_ONCE = 512  # fewer than for sentences, since each gives many vectors
_LONGEST_WORD = 100  # characters that are saved: an array of strings is as wide as its longest


class WordEmbedder(Embedder):
    def __call__(self, texts: Sequence[str]) -> tuple[Vectors, LanguageIds]:
        """Return a row for each word of all `texts` in turn. Words are split at spaces."""
        sentences = split_words(self._task.tokenizer, [checked(text).split() for text in texts])
        text_languages = np.array([self._language_id(pieces.ids) for pieces in sentences], np.int32)
        word_languages = text_languages.repeat([len(pieces.sizes) for pieces in sentences])
        vectors = np.zeros((len(word_languages), self.width), np.float32)
        for language_id in set(word_languages.tolist()):
            group = [sentences[index] for index in np.flatnonzero(text_languages == language_id)]
            language = self._languages[language_id]
            vectors[word_languages == language_id] = self._word_vectors(group, language)
        self._add_to_means(vectors, word_languages)
        return vectors, word_languages

    def _word_vectors(self, sentences: Sequence[Pieces], language: str) -> Vectors:
        batch_size = self._options.batch_size
        all_states = piece_states(self._task, sentences, language, self._layers, batch_size)
        vectors = []
        for pieces, states in zip(sentences, all_states, strict=True):
            vectors.append(pieces.by_word(states)[:, 0].numpy())
        return np.concatenate(vectors)

    def by_text(self, texts: Sequence[str]) -> list[Vectors]:
        """Return the finished vectors [words, dim] of each text."""
        vectors, language_ids = self(texts)
        ends = np.cumsum([len(checked(text).split()) for text in texts], dtype=int)
        # The part after the last end is empty.
        return np.split(self.finish(vectors, language_ids), ends)[:-1]

    def save(self, lines: Iterable[str], file: BinaryIO, scratch: Path) -> int:
        """Write a .npz with each word, its vector and its line. Return the number of words."""
        words: list[str] = []
        words_per_line: list[int] = []
        languages = [np.zeros(0, np.int32)]  # so that an empty input can be concatenated too
        with closing(RowsOnDisk(scratch, self.width)) as vector_rows:
            for chunk in chunks_of(lines, _LINES_AT_ONCE):
                vectors, language_ids = self(chunk)
                vector_rows.append(vectors)
                languages.append(language_ids)
                for line in chunk:
                    line_words = line.split()
                    words += [word[:_LONGEST_WORD] for word in line_words]
                    words_per_line.append(len(line_words))
            all_vectors = vector_rows.array()
            self.finish_in_place(all_vectors, np.concatenate(languages))
            line_numbers = np.arange(len(words_per_line)).repeat(words_per_line)
            np.savez(file, vectors=all_vectors, words=np.array(words, str), lines=line_numbers)
        return len(words)

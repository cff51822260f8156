"""Our three ways to split text: sentencepiece's subwords, words and characters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from struct import pack
from typing import Any

import numpy as np
import sentencepiece
from numpy.typing import NDArray

Packed = tuple[NDArray[np.int32], NDArray[np.int64]]  # rows of ids end to end, and their lengths

_REMEMBERED_CHARACTERS = 1_000_000
_LINE_END = -1
UNK = "<unk>"
SPECIALS = (UNK, "<pad>", "<bos>", "<eos>", "<sep>", "<mask>")
SPACE_MARK = "▁"


def packed(rows: Sequence[Sequence[int]]) -> Packed:
    return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64)


class WordMemo:
    """Encodes lines by looking their words up, for an `encode` that treats each word alone.

    `space_id` stands for a space that no word follows, and no text may hold the `separator`.
    """

    def __init__(
        self, encode: Callable[[list[str]], list[list[int]]], space_id: int, separator: str
    ) -> None:
        self._encode, self._joint = encode, f" {separator} "
        self._fixed = {"": pack("i", space_id), separator: pack("i", _LINE_END)}
        self._known, self._characters = dict(self._fixed), 0

    def encode(self, texts: Sequence[str]) -> Packed:
        if self._characters > _REMEMBERED_CHARACTERS:
            self._known, self._characters = dict(self._fixed), 0
        # All lines as one, so that no step in Python is taken for a line or a known word.
        words = self._joint.join([*filter(None, texts), ""]).split(" ")[:-1]
        new = list(set(words).difference(self._known))
        for word, pieces in zip(new, self._encode(new), strict=True):
            self._known[word] = pack(f"{len(pieces)}i", *pieces)
        self._characters += sum(map(len, new))
        ids = np.frombuffer(b"".join(map(self._known.__getitem__, words)), np.int32)
        ends, lengths = ids == _LINE_END, np.zeros(len(texts), np.int64)
        lengths[np.fromiter(map(bool, texts), bool)] = np.diff(ends.nonzero()[0], prepend=-1) - 1
        return ids[~ends], lengths


def language_tag(language: str) -> str:
    """The control token that asks for text in `language`."""
    return f"<2{language}>"


def is_tag(token: str) -> bool:
    return token.startswith("<2") and token.endswith(">")


@dataclass(frozen=True)
class Frame:
    """The control tokens that an imported model has always seen around a text, as [CLS] is."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()  # two texts
    closing: tuple[int, ...] = ()


class Splitter(ABC):
    """Text to ids and back. It never gives a control token for text that looks like one."""

    kind: str
    tokens: list[str]
    roles: dict[str, int]  # its control tokens; SPECIALS go by our names, whatever it calls them
    byte_ids: Sequence[int] = ()  # of the 256 bytes, if it falls back to them
    frame: Frame | None = None

    @abstractmethod
    def encode(self, texts: list[str], continued: bool) -> list[list[int]]: ...

    def encode_lines(self, texts: Sequence[str]) -> Packed:
        """Many texts, of which none continues another."""
        return packed(self.encode(list(texts), continued=False))

    def encode_parts(self, text: str) -> list[list[int]]:
        """The ids of a continued text, cut wherever no piece may cross."""
        return self.encode([text], continued=True)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def starts_word(self, token_id: int) -> bool:
        """Whether the token brings its own space."""
        return False

    def to_bytes(self) -> bytes:
        return b""


class Subwords(Splitter):
    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self.processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (RuntimeError, OSError, ValueError) as error:
            raise ValueError("it is cut short, or is no sentencepiece model") from error
        self.tokens = [processor.id_to_piece(i) for i in range(processor.get_piece_size())]
        native = (processor.unk_id(), processor.pad_id(), processor.bos_id(), processor.eos_id())
        self.roles = {name: self.tokens.index(name) for name in SPECIALS if name in self.tokens}
        self.roles |= {name: i for name, i in zip(SPECIALS, native, strict=False) if i >= 0}
        further = {*filter(processor.is_control, range(len(self.tokens)))} - {*self.roles.values()}
        self.roles |= {self.tokens[i]: i for i in sorted(further)}
        self.byte_ids = [i for i in range(len(self.tokens)) if processor.is_byte(i)]
        self._newline: list[int] = processor.encode("\n")
        self._memo = WordMemo(processor.encode, processor.piece_to_id(SPACE_MARK), SPACE_MARK)

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        encoded = self._encode_plain(texts, continued)
        if self.byte_ids:
            for row, text in enumerate(texts):
                if SPACE_MARK in text:
                    encoded[row] = self._encode_with_marks(text, continued)
        return encoded

    def _encode_plain(self, texts: list[str], continued: bool) -> list[list[int]]:
        if not continued:
            return list(self.processor.encode(texts))
        # sentencepiece starts a text with a space. Let a newline take it, and cut that off.
        skip = len(self._newline)
        return [ids[skip:] for ids in self.processor.encode(["\n" + text for text in texts])]

    def encode_lines(self, texts: Sequence[str]) -> Packed:
        by_words = self._words_are_independent and SPACE_MARK not in "".join(texts)
        return self._memo.encode(texts) if by_words else super().encode_lines(texts)

    @cached_property
    def is_bpe(self) -> bool:
        """Its scores are ranks."""
        return all(self.processor.get_score(i) % 1 == 0 for i in range(len(self.tokens)))

    @cached_property
    def _words_are_independent(self) -> bool:
        """True of a lossless BPE model whose pieces span no space. A unigram model's ties vary."""
        processor, probe = self.processor, " Ａ  b\t "
        ids = processor.encode(probe)
        return (
            self.is_bpe
            and not any(SPACE_MARK in token[1:] for token in self.tokens)
            and processor.decode(ids) == probe
            and self._memo.encode([probe])[0].tolist() == ids
        )

    def _encode_with_marks(self, text: str, continued: bool) -> list[int]:
        """sentencepiece would read a literal ▁ as a space; spelt in bytes, it survives."""
        first, *rest = text.split(SPACE_MARK)
        ids = self._encode_plain([first], continued)[0]
        for part in self._encode_plain(rest, continued=True):
            ids += [self.byte_ids[byte] for byte in SPACE_MARK.encode()] + part
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.processor.decode(list(ids)))

    def starts_word(self, token_id: int) -> bool:
        return self.tokens[token_id][0] == SPACE_MARK

    def to_bytes(self) -> bytes:
        return self._model

    def description(self) -> Any:
        """The model as a protobuf message, to read or to change."""
        from sentencepiece import sentencepiece_model_pb2  # slow to import, and seldom needed

        return sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]


class _Listed(Splitter):
    """A plain list of tokens; whatever is not in it becomes <unk>."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.roles = {t: i for i, t in enumerate(tokens) if t in SPECIALS or is_tag(t)}
        self._ids = {token: i for i, token in enumerate(tokens) if token not in self.roles}

    def _look_up(self, tokens: Sequence[str]) -> list[int]:
        find, unknown = self._ids.get, self.roles[UNK]
        return [find(token, unknown) for token in tokens]


class Words(_Listed):
    def __init__(self, tokens: Sequence[str], lower: bool = True) -> None:
        super().__init__(tokens)
        self.lower = lower
        self.kind = "word" if lower else "cased-word"

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up((text.lower() if self.lower else text).split()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.tokens[i] for i in ids)


class Characters(_Listed):
    kind = "char"

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.tokens[i] for i in ids)

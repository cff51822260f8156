"""Tokenizer backends, called splitters: sentencepiece subwords, words and characters."""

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

Packed = tuple[NDArray[np.int32], NDArray[np.int64]]  # concatenated token ids, and row lengths

_REMEMBERED_CHARACTERS = 1_000_000
_LINE_END = -1
UNK = "<unk>"
SPECIALS = (UNK, "<pad>", "<bos>", "<eos>", "<sep>", "<mask>")
SPACE_MARK = "▁"
TURKIC = {"İ": "i", "I": "ı"}


def packed(rows: Sequence[Sequence[int]]) -> Packed:
    return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64)


class WordMemo:
    """A per-word cache that speeds up an `encode` whose tokens never cross a space.

    `space_id` stands for a space that no word follows, and no text may hold the `separator`.
    """

    def __init__(
        self, encode: Callable[[list[str]], list[list[int]]], space_id: int, separator: str
    ) -> None:
        self._encode, self._separator = encode, f" {separator} "
        self._fixed = {"": pack("i", space_id), separator: pack("i", _LINE_END)}
        self._cache, self._characters = dict(self._fixed), 0

    def encode(self, texts: Sequence[str]) -> Packed:
        if self._characters > _REMEMBERED_CHARACTERS:
            self._cache, self._characters = dict(self._fixed), 0
        # Join all lines, so that no Python loop runs over lines or cached words.
        words = self._separator.join([*filter(None, texts), ""]).split(" ")[:-1]
        new = list(set(words).difference(self._cache))
        for word, pieces in zip(new, self._encode(new), strict=True):
            self._cache[word] = pack(f"{len(pieces)}i", *pieces)
        self._characters += sum(map(len, new))
        ids = np.frombuffer(b"".join(map(self._cache.__getitem__, words)), np.int32)
        ends, lengths = ids == _LINE_END, np.zeros(len(texts), np.int64)
        lengths[np.fromiter(map(bool, texts), bool)] = np.diff(ends.nonzero()[0], prepend=-1) - 1
        return ids[~ends], lengths


SYNTHETIC_TAG = "<synthetic>"  # follows a source that a machine wrote


def language_tag(language: str) -> str:
    """Return the special token that selects `language` as the target language."""
    return f"<2{language}>"


def is_tag(token: str) -> bool:
    return token.startswith("<2") and token.endswith(">")


@dataclass(frozen=True)
class Frame:
    """The special tokens that an imported model expects around a text, such as [CLS] and [SEP]."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()  # between the two texts of a pair
    closing: tuple[int, ...] = ()


class Splitter(ABC):
    """A tokenizer backend: text to ids and back. Text never encodes to a special token."""

    kind: str
    tokens: list[str]
    roles: dict[str, int]  # special token ids; SPECIALS use xlm's names, whatever the model's are
    byte_ids: Sequence[int] = ()  # the 256 byte-fallback tokens, if it has them
    frame: Frame | None = None

    @abstractmethod
    def encode(self, texts: list[str], continued: bool) -> list[list[int]]: ...

    def encode_lines(self, texts: Sequence[str]) -> Packed:
        """Encode a batch of lines, each as the start of a text."""
        return packed(self.encode(list(texts), continued=False))

    def encode_parts(self, text: str) -> list[list[int]]:
        """Encode a continued text as pre-tokens: the parts that no subword may cross."""
        return self.encode([text], continued=True)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def starts_word(self, token_id: int) -> bool:
        """Return whether the token includes a leading space."""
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
        extra = {*filter(processor.is_control, range(len(self.tokens)))} - {*self.roles.values()}
        self.roles |= {self.tokens[i]: i for i in sorted(extra)}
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
        # sentencepiece adds a dummy prefix space. Put a newline first, then drop its tokens.
        skip = len(self._newline)
        return [ids[skip:] for ids in self.processor.encode(["\n" + text for text in texts])]

    def encode_lines(self, texts: Sequence[str]) -> Packed:
        by_words = self._words_are_independent and SPACE_MARK not in "".join(texts)
        return self._memo.encode(texts) if by_words else super().encode_lines(texts)

    @cached_property
    def is_bpe(self) -> bool:
        """Whether this is a BPE model, whose scores are whole-number merge ranks."""
        return all(self.processor.get_score(i) % 1 == 0 for i in range(len(self.tokens)))

    @cached_property
    def _words_are_independent(self) -> bool:
        """Whether `WordMemo` is exact: lossless BPE, no piece across a space, no unigram ties."""
        processor, probe = self.processor, " Ａ  b\t "
        ids = processor.encode(probe)
        return (
            self.is_bpe
            and not any(SPACE_MARK in token[1:] for token in self.tokens)
            and processor.decode(ids) == probe
            and self._memo.encode([probe])[0].tolist() == ids
        )

    def _encode_with_marks(self, text: str, continued: bool) -> list[int]:
        """Encode a literal ▁ as bytes, since sentencepiece would read it as a space."""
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
        """Return the sentencepiece model as a protobuf message, to read or to change."""
        from sentencepiece import sentencepiece_model_pb2  # slow to import, and seldom needed

        return sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]


class _TokenList(Splitter):
    """A plain list of tokens; whatever is not in it becomes <unk>."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.roles = {t: i for i, t in enumerate(tokens) if t in SPECIALS or is_tag(t)}
        self._ids = {token: i for i, token in enumerate(tokens) if token not in self.roles}

    def _look_up(self, tokens: Sequence[str]) -> list[int]:
        find, unknown = self._ids.get, self.roles[UNK]
        return [find(token, unknown) for token in tokens]


def lower_case(text: str, capitals: str) -> str:
    for capital in capitals:
        text = text.replace(capital, TURKIC[capital])
    return text.lower()


class Words(_TokenList):
    def __init__(self, tokens: Sequence[str], lower: bool = True, capitals: str = "") -> None:
        """`capitals` are those of İ and I that are lower-cased as in Turkish."""
        super().__init__(tokens)
        self.lower, self.capitals = lower, capitals
        self.kind = "word" if lower else "cased-word"

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up(self.folded(text).split()) for text in texts]

    def folded(self, text: str) -> str:
        return lower_case(text, self.capitals) if self.lower else text

    def to_bytes(self) -> bytes:
        return self.capitals.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.tokens[i] for i in ids)


class Characters(_TokenList):
    kind = "char"

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.tokens[i] for i in ids)

"""Tokenizer backends, called splitters: sentencepiece subwords, words and characters."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from xlm.text.model_proto import parse_model

Packed = tuple[NDArray[np.int32], NDArray[np.int64]]  # concatenated token ids, and row lengths

UNK = "<unk>"
# Every tokenizer has these special tokens. In a vocabulary that xlm learns they are ids 0 to 5.
SPECIALS = (UNK, "<pad>", "<bos>", "<eos>", "<sep>", "<mask>")
SYNTHETIC_TAG = "<synthetic>"  # follows a source that a machine wrote
SPACE_MARK = "▁"  # how sentencepiece writes a space inside a token
TURKIC = {"İ": "i", "I": "ı"}  # the capitals that Turkish lower-cases differently from Python


def language_tag(language: str) -> str:
    """Return the special token that selects `language` as the target language."""
    return f"<2{language}>"


def is_tag(token: str) -> bool:
    """Whether `token` has the form of a `language_tag`."""
    return token.startswith("<2") and token.endswith(">")


def lower_case(text: str, capitals: str) -> str:
    """Lower-case `text`. `capitals` are those of İ and I that are lower-cased as in Turkish."""
    for capital in capitals:
        text = text.replace(capital, TURKIC[capital])
    return text.lower()


def packed(rows: Sequence[Sequence[int]]) -> Packed:
    ids = np.fromiter(chain.from_iterable(rows), np.int32)
    lengths = np.fromiter(map(len, rows), np.int64)
    return ids, lengths


@dataclass(frozen=True)
class Frame:
    """The special tokens that an imported model expects around a text, such as [CLS] and [SEP]."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()  # between the two texts of a pair
    closing: tuple[int, ...] = ()


class Splitter(ABC):
    """A tokenizer backend: text to ids and back. Text never encodes to a special token."""

    kind: str  # names the backend in a checkpoint
    tokens: list[str]
    roles: dict[str, int]  # special token ids; SPECIALS use xlm's names, whatever the model's are
    byte_ids: Sequence[int] = ()  # the 256 byte-fallback tokens, if it has them
    frame: Frame | None = None

    @abstractmethod
    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        """Return the ids of each text. A `continued` text does not start a new word."""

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
        """Return what is needed, beside `kind` and `tokens`, to build this splitter again."""
        return b""


class WordCache:
    """Speeds up an `encode` whose tokens never cross a space, by encoding each word only once.

    `space_id` stands for a space that no word follows. No text may hold the `separator`.
    The cache is emptied once its words have `capacity` characters, which bounds its memory.
    """

    _LINE_END = -1  # stands between lines in the stream of ids, and is no token's id

    def __init__(
        self,
        encode: Callable[[list[str]], list[list[int]]],
        space_id: int,
        separator: str,
        capacity: int = 1_000_000,
    ) -> None:
        self._encode = encode
        self._space_id = space_id
        self._separator = separator
        self._capacity = capacity
        self._clear()

    def _clear(self) -> None:
        # A word's ids are kept as the bytes of int32s, so that one `join` concatenates a batch.
        self._ids_of_word = {
            "": struct.pack("i", self._space_id),
            self._separator: struct.pack("i", self._LINE_END),
        }
        self._characters = 0

    def encode(self, texts: Sequence[str]) -> Packed:
        if self._characters > self._capacity:
            self._clear()

        # All lines become one list of words, with the separator after each line. This is the hot
        # path of tokenizing a corpus, so no Python loop runs over lines or over cached words.
        lines = list(filter(None, texts))
        words = f" {self._separator} ".join([*lines, ""]).split(" ")[:-1]
        self._add(list(set(words).difference(self._ids_of_word)))
        ids = np.frombuffer(b"".join(map(self._ids_of_word.__getitem__, words)), np.int32)

        is_line_end = ids == self._LINE_END
        has_text = np.fromiter(map(bool, texts), bool)
        lengths = np.zeros(len(texts), np.int64)
        lengths[has_text] = np.diff(np.flatnonzero(is_line_end), prepend=-1) - 1
        return ids[~is_line_end], lengths

    def _add(self, words: list[str]) -> None:
        for word, ids in zip(words, self._encode(words), strict=True):
            self._ids_of_word[word] = struct.pack(f"{len(ids)}i", *ids)
        self._characters += sum(map(len, words))


class Subwords(Splitter):
    """A sentencepiece model, learnt by xlm or by anyone else."""

    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (RuntimeError, OSError, ValueError) as error:
            raise ValueError("it is cut short, or is no sentencepiece model") from error
        self._model = model
        self.processor = processor
        self.tokens = [processor.id_to_piece(i) for i in range(processor.get_piece_size())]
        self.roles = self._find_roles()
        self.byte_ids = [i for i in range(len(self.tokens)) if processor.is_byte(i)]
        self._newline_ids: list[int] = processor.encode("\n")
        self._word_cache = WordCache(
            processor.encode, space_id=processor.piece_to_id(SPACE_MARK), separator=SPACE_MARK
        )

    def _find_roles(self) -> dict[str, int]:
        roles = {}
        for name in SPECIALS:
            if name in self.tokens:
                roles[name] = self.tokens.index(name)

        # The model's declared roles count for more than spellings: its <eos> may be called </s>.
        declared = {
            UNK: self.processor.unk_id(),
            "<pad>": self.processor.pad_id(),
            "<bos>": self.processor.bos_id(),
            "<eos>": self.processor.eos_id(),
        }
        for name, token_id in declared.items():
            if token_id >= 0:  # sentencepiece gives -1 for a token that the model lacks
                roles[name] = token_id

        # Any other control token, such as a language tag, goes by its own name.
        with_role = set(roles.values())
        for token_id, token in enumerate(self.tokens):
            if self.processor.is_control(token_id) and token_id not in with_role:
                roles[token] = token_id
        return roles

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
        encoded = self.processor.encode(["\n" + text for text in texts])
        return [ids[len(self._newline_ids) :] for ids in encoded]

    def _encode_with_marks(self, text: str, continued: bool) -> list[int]:
        """Encode a literal ▁ as bytes, since sentencepiece would read it as a space."""
        mark_ids = [self.byte_ids[byte] for byte in SPACE_MARK.encode()]
        first, *rest = text.split(SPACE_MARK)
        ids = self._encode_plain([first], continued)[0]
        for part_ids in self._encode_plain(rest, continued=True):
            ids += mark_ids + part_ids
        return ids

    def encode_lines(self, texts: Sequence[str]) -> Packed:
        if self.encodes_words_independently and SPACE_MARK not in "".join(texts):
            return self._word_cache.encode(texts)
        return super().encode_lines(texts)

    @cached_property
    def is_bpe(self) -> bool:
        """Whether this is a BPE model, whose scores are whole-number merge ranks."""
        return all(self.processor.get_score(i) % 1 == 0 for i in range(len(self.tokens)))

    @cached_property
    def encodes_words_independently(self) -> bool:
        """Whether a line's ids are exactly those of its words, so that words can be cached."""
        # A unigram model breaks ties by rounding, which depends on the words before.
        if not self.is_bpe:
            return False
        if any(SPACE_MARK in token[1:] for token in self.tokens):
            return False
        # A model that normalises text, or treats spaces in another way, fails on this text.
        probe = " Ａ  b\t "
        ids = self.processor.encode(probe)
        if self.processor.decode(ids) != probe:
            return False
        cached_ids, _ = self._word_cache.encode([probe])
        return bool(cached_ids.tolist() == ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.processor.decode(list(ids)))

    def starts_word(self, token_id: int) -> bool:
        return self.tokens[token_id][0] == SPACE_MARK

    def to_bytes(self) -> bytes:
        return self._model

    def description(self) -> Any:
        """Return the sentencepiece model as a protobuf message, to read or to change."""
        return parse_model(self._model)


class _TokenList(Splitter):
    """A plain list of tokens; whatever is not in it becomes <unk>."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.roles = {}
        self._text_ids: dict[str, int] = {}  # without the special tokens, which text never gives
        for token_id, token in enumerate(tokens):
            if token in SPECIALS or is_tag(token):
                self.roles[token] = token_id
            else:
                self._text_ids[token] = token_id

    def _look_up(self, tokens: Sequence[str]) -> list[int]:
        id_of = self._text_ids.get
        unk_id = self.roles[UNK]
        return [id_of(token, unk_id) for token in tokens]


class Words(_TokenList):
    """Splits at white space."""

    def __init__(self, tokens: Sequence[str], lower: bool = True, capitals: str = "") -> None:
        """`capitals` are those of İ and I that are lower-cased as in Turkish."""
        super().__init__(tokens)
        self.lower = lower
        self.capitals = capitals
        self.kind = "word" if lower else "cased-word"

    def folded(self, text: str) -> str:
        """Return `text` in the case that the vocabulary has."""
        return lower_case(text, self.capitals) if self.lower else text

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up(self.folded(text).split()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.tokens[i] for i in ids)

    def to_bytes(self) -> bytes:
        return self.capitals.encode()


class Characters(_TokenList):
    """Makes each character a token."""

    kind = "char"

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        return [self._look_up(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.tokens[i] for i in ids)

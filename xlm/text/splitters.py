"""The three ways to split text: sentencepiece's subwords, words and characters."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Protocol

import sentencepiece

UNK = "<unk>"
SPECIALS = (UNK, "<pad>", "<bos>", "<eos>", "<sep>", "<mask>")
SPACE_MARK = "▁"
_REMEMBERED_CHARACTERS = 1_000_000


def language_tag(language: str) -> str:
    """The control token that asks for text in `language`."""
    return f"<2{language}>"


def is_tag(token: str) -> bool:
    return token.startswith("<2") and token.endswith(">")


class Splitter(Protocol):
    """Text to ids and back. It never gives a control token for text that looks like one."""

    kind: str
    tokens: list[str]
    roles: dict[str, int]  # the ids of those SPECIALS that it has, whatever it calls them

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def to_bytes(self) -> bytes: ...


class Subwords:
    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (RuntimeError, OSError, ValueError) as error:
            raise ValueError("it is cut short, or is no sentencepiece model") from error
        self.tokens = [processor.id_to_piece(i) for i in range(processor.get_piece_size())]
        native = (processor.unk_id(), processor.pad_id(), processor.bos_id(), processor.eos_id())
        self.roles = {name: self.tokens.index(name) for name in SPECIALS if name in self.tokens}
        self.roles |= {name: i for name, i in zip(SPECIALS, native, strict=False) if i >= 0}
        self.byte_ids = [i for i in range(len(self.tokens)) if processor.is_byte(i)]
        self._newline: list[int] = processor.encode("\n")
        self._words: dict[str, list[int]] = {}
        self._remembered = 0

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        encoded = self._encode_plain(texts, continued)
        if self.byte_ids:
            for row, text in enumerate(texts):
                if SPACE_MARK in text:
                    encoded[row] = self._encode_with_marks(text, continued)
        return encoded

    def _encode_plain(self, texts: list[str], continued: bool) -> list[list[int]]:
        if not continued:
            by_words = len(texts) > 1 and self._words_are_independent
            return self._encode_words(texts) if by_words else list(self._processor.encode(texts))
        # sentencepiece starts a text with a space. Let a newline take it, and cut that off.
        skip = len(self._newline)
        return [ids[skip:] for ids in self._processor.encode(["\n" + text for text in texts])]

    @cached_property
    def _words_are_independent(self) -> bool:
        """True of a lossless BPE model whose pieces span no space. A unigram model's ties vary."""
        processor, probe = self._processor, " Ａ  b\t "
        ids = processor.encode(probe)
        return (
            all(processor.get_score(i) % 1 == 0 for i in range(len(self.tokens)))  # BPE's ranks
            and not any(SPACE_MARK in token[1:] for token in self.tokens)
            and processor.decode(ids) == probe
            and self._encode_words([probe]) == [ids]
        )

    def _encode_words(self, texts: list[str]) -> list[list[int]]:
        """Most words have come before, and looking one up is far quicker than splitting it."""
        if not self._words or self._remembered > _REMEMBERED_CHARACTERS:
            self._words, self._remembered = {"": [self._processor.piece_to_id(SPACE_MARK)]}, 0
        known, lines = self._words, [text.split(" ") if text else [] for text in texts]
        new = list(set(chain.from_iterable(lines)).difference(known))
        known.update(zip(new, self._processor.encode(new), strict=True))
        self._remembered += sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in lines]

    def _encode_with_marks(self, text: str, continued: bool) -> list[int]:
        """sentencepiece would read a literal ▁ as a space; spelt in bytes, it survives."""
        first, *rest = text.split(SPACE_MARK)
        ids = self._encode_plain([first], continued)[0]
        for part in self._encode_plain(rest, continued=True):
            ids += [self.byte_ids[byte] for byte in SPACE_MARK.encode()] + part
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode(list(ids)))

    def to_bytes(self) -> bytes:
        return self._model


class _Listed:
    """A plain list of tokens; whatever is not in it becomes <unk>."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.roles = {name: self.tokens.index(name) for name in SPECIALS if name in self.tokens}
        self._ids = {token: i for i, token in enumerate(tokens) if token not in SPECIALS}

    def _look_up(self, tokens: Sequence[str]) -> list[int]:
        find, unknown = self._ids.get, self.roles[UNK]
        return [find(token, unknown) for token in tokens]

    def to_bytes(self) -> bytes:
        return b""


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


def restore_splitter(kind: str, tokens: Sequence[str], model: bytes) -> Splitter:
    if kind == Subwords.kind:
        return Subwords(model)
    if kind == Characters.kind:
        return Characters(tokens)
    return Words(tokens, lower={"word": True, "cased-word": False}[kind])

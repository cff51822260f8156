"""The tokenizer: a backend (`Splitter`), plus the special tokens that the backend lacks."""

import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from xlm import registry
from xlm.errors import DataError, OptionError
from xlm.text.learn import LISTED_KINDS, check_size, learn_listed, learn_subwords
from xlm.text.splitters import SPECIALS, Characters, Splitter, Subwords, Words

MASK = "<mask>"
_LINE_BREAKS = {ord(c): repr(c)[1:-1] for c in "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}


def normalise(text: str) -> str:
    """Apply NFC and remove byte-order marks (BOM). Text gets no other normalisation."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def is_unicode(text: str) -> bool:
    """Return false for a lone surrogate, which JSON and a terminal can both hand over."""
    return text.isascii() or text.encode("utf-8", "ignore").decode() == text


def checked(text: object) -> str:
    """Validate and normalise text that comes from a caller rather than from a file."""
    if not isinstance(text, str):
        raise DataError(f"expected a string or a list of strings, but found {text!r}.")
    if not is_unicode(text):
        raise DataError(f"{text!a} is not valid Unicode. Is the terminal set to UTF-8?")
    return normalise(text)


def on_one_line(text: str) -> str:
    r"""Write line breaks as escapes such as \n, for files that hold one entry a line."""
    return text.translate(_LINE_BREAKS)


class Tokenizer:
    """Encodes text to token ids and back. Text that looks like a special token stays text."""

    def __init__(self, splitter: Splitter, added: Iterable[str] = ()) -> None:
        self.splitter = splitter
        missing = [name for name in SPECIALS if name not in splitter.roles]
        self.added = list(dict.fromkeys(n for n in [*missing, *added] if n not in splitter.roles))
        self.tokens: list[str] = splitter.tokens + self.added
        self.controls: dict[str, int] = splitter.roles | {
            name: i for i, name in enumerate(self.added, start=len(splitter.tokens))
        }
        self.unk_id, self.pad_id, self.bos_id, self.eos_id, self.sep_id, self.mask_id = (
            self.controls[name] for name in SPECIALS
        )

    @classmethod
    def learn(cls, lines: Iterable[str], *, kind: str = "bpe", size: int = 8000) -> "Tokenizer":
        """Learn a bpe, unigram, word or char vocabulary of at most `size` types, in memory."""
        if kind not in ("bpe", "unigram", *LISTED_KINDS):
            raise OptionError(f"kind must be bpe, unigram, word or char, not {kind!r}.")
        check_size(kind, size)
        learn = learn_listed if kind in LISTED_KINDS else learn_subwords
        return cls(learn([normalise(line).strip() for line in lines], kind, size))

    def __len__(self) -> int:
        return len(self.tokens)

    def with_controls(self, names: Iterable[str]) -> "Tokenizer":
        """Return a tokenizer with these special tokens appended; no existing id changes."""
        return Tokenizer(self.splitter, [*self.added, *names])

    def encode(self, text: str, *, continued: bool = False) -> list[int]:
        """Return the ids of `text`, without <eos>. `continued` text does not start a new word."""
        return self.splitter.encode([normalise(text)], continued)[0]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text. <eos> becomes a newline; other special tokens but <unk> are dropped."""
        hidden = set(self.controls.values()) - {self.unk_id, self.eos_id}
        shown = (int(i) for i in ids if int(i) not in hidden)
        return "".join(
            "\n" * len(list(run)) if is_end else self.splitter.decode(list(run))
            for is_end, run in itertools.groupby(shown, key=lambda i: i == self.eos_id)
        )

    def starts_word(self, token_id: int) -> bool:
        return self.splitter.starts_word(token_id)

    @property
    def fallback_ids(self) -> Sequence[int]:
        """The ids that encode out-of-vocabulary text: <unk> and the byte-fallback tokens."""
        byte_ids = self.splitter.byte_ids
        # Tabs and newlines are always encoded as bytes, so they do not count.
        return [self.unk_id, *(i for byte, i in enumerate(byte_ids) if byte not in b"\t\n")]

    @cached_property
    def fingerprint(self) -> str:
        """A hash, equal for tokenizers that encode alike. Added special tokens do not count."""
        listing = json.dumps([self.splitter.kind, self.splitter.tokens]).encode()
        return hashlib.sha256(listing + self.splitter.to_bytes()).hexdigest()

    def to_state(self) -> dict[str, Any]:
        return {
            "kind": self.splitter.kind,
            "tokens": self.splitter.tokens,
            "model": self.splitter.to_bytes().hex(),
            "added": self.added,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Tokenizer":
        splitter = _restore_splitter(state["kind"], state["tokens"], bytes.fromhex(state["model"]))
        if splitter.tokens != state["tokens"]:
            raise ValueError("the token list disagrees with the tokenizer's model")
        return cls(splitter, state["added"])


def _restore_splitter(kind: str, tokens: Sequence[str], model: bytes) -> Splitter:
    if kind == Subwords.kind:
        return Subwords(model)
    if kind == "huggingface":
        imported: Splitter = registry.hook("imported_splitter")(model)
        return imported
    if kind == Characters.kind:
        return Characters(tokens)
    return Words(tokens, {"word": True, "cased-word": False}[kind], model.decode())

"""The tokenizer: a backend (`Splitter`), plus the special tokens that the backend lacks."""

import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from xlm.errors import DataError, OptionError
from xlm.text.imported import Imported
from xlm.text.learn import LISTED_KINDS, SUBWORD_KINDS, check_size, learn_listed, learn_subwords
from xlm.text.splitters import SPECIALS, Characters, Splitter, Subwords, Words

MASK = "<mask>"

_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # all that str.splitlines splits at
_ESCAPED_LINE_BREAKS = {ord(character): repr(character)[1:-1] for character in _LINE_BREAKS}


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
    return text.translate(_ESCAPED_LINE_BREAKS)


class Tokenizer:
    """Encodes text to token ids and back. Text that looks like a special token stays text."""

    def __init__(self, splitter: Splitter, added: Iterable[str] = ()) -> None:
        """Append to the splitter's tokens those of SPECIALS and `added` that it lacks."""
        self.splitter = splitter
        self.tokens: list[str] = list(splitter.tokens)
        self.controls: dict[str, int] = dict(splitter.roles)  # every special token's id, by name
        self.added: list[str] = []
        for name in [*SPECIALS, *added]:
            if name not in self.controls:
                self.controls[name] = len(self.tokens)
                self.tokens.append(name)
                self.added.append(name)

        self.unk_id = self.controls["<unk>"]
        self.pad_id = self.controls["<pad>"]
        self.bos_id = self.controls["<bos>"]
        self.eos_id = self.controls["<eos>"]
        self.sep_id = self.controls["<sep>"]
        self.mask_id = self.controls[MASK]

    @classmethod
    def learn(cls, lines: Iterable[str], *, kind: str = "bpe", size: int = 8000) -> "Tokenizer":
        """Learn a bpe, unigram, word or char vocabulary of at most `size` types, in memory."""
        if kind not in SUBWORD_KINDS + LISTED_KINDS:
            raise OptionError(f"kind must be bpe, unigram, word or char, not {kind!r}.")
        check_size(kind, size)
        texts = [normalise(line).strip() for line in lines]
        if kind in LISTED_KINDS:
            return cls(learn_listed(texts, kind, size))
        return cls(learn_subwords(texts, kind, size))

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
        shown = [int(i) for i in ids if int(i) not in hidden]
        parts = []
        for is_eos, run in itertools.groupby(shown, key=lambda i: i == self.eos_id):
            run_ids = list(run)
            if is_eos:
                parts.append("\n" * len(run_ids))
            else:
                parts.append(self.splitter.decode(run_ids))
        return "".join(parts)

    def decode_rows(self, rows: Iterable[Sequence[int]]) -> list[str]:
        """Return the text of each row, without any special token, not even <unk>."""
        special = set(self.controls.values())
        texts = []
        for row in rows:
            texts.append(self.splitter.decode([token for token in row if token not in special]))
        return texts

    def starts_word(self, token_id: int) -> bool:
        """Return whether the token includes a leading space."""
        return self.splitter.starts_word(token_id)

    @property
    def fallback_ids(self) -> Sequence[int]:
        """The ids that encode out-of-vocabulary text: <unk>, then the byte-fallback tokens."""
        ids = [self.unk_id]
        for byte, token_id in enumerate(self.splitter.byte_ids):
            # Tabs and newlines are always encoded as bytes, so they do not count.
            if byte not in b"\t\n":
                ids.append(token_id)
        return ids

    @cached_property
    def fingerprint(self) -> str:
        """A hash, equal for tokenizers that encode alike. Added special tokens do not count."""
        listing = json.dumps([self.splitter.kind, self.splitter.tokens]).encode()
        return hashlib.sha256(listing + self.splitter.to_bytes()).hexdigest()

    def to_state(self) -> dict[str, Any]:
        """Return the tokenizer as plain data, which is how a checkpoint stores it."""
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
    if kind == Imported.kind:
        return Imported(model)
    if kind == Characters.kind:
        return Characters(tokens)
    if kind in ("word", "cased-word"):
        return Words(tokens, lower=kind == "word", capitals=model.decode())
    raise ValueError(f"its tokenizer is of the unknown kind {kind!r}")

"""Adding tokens to a splitter and dropping them: one editor for each way that they are stored."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from xlm.errors import OptionError
from xlm.text.imported import BYTE_TOKENS, Imported, tokens_of
from xlm.text.merges import Pair, merge_steps
from xlm.text.splitters import SPECIALS, Characters, Splitter, Subwords, Words

UNLIKELY = -1e4  # the score of a unigram piece that text should never be split into
_ASCII = [chr(code) for code in range(0x21, 0x7F)]


def _merge_bonuses() -> Iterator[float]:
    """In a unigram model, a new piece scores this little above its two parts.

    So it takes their place where they stood, and the earlier of two overlapping merges wins.
    """
    return (0.1 / math.log2(n) for n in itertools.count(2))


class Editor(ABC):
    """Works on a copy. `add` appends, so that no id changes."""

    joins_pieces = True  # whether longer pieces can be made of shorter ones
    spells_bytes = False  # whether a piece's characters stand for bytes

    @abstractmethod
    def symbols(self, word: str) -> list[str]:
        """The smallest tokens that `word` could be spelt with, known or not."""

    def joined(self, left: str, right: str) -> str:
        return left + right

    @abstractmethod
    def add(self, token: str, parts: Pair | None = None) -> None: ...

    @abstractmethod
    def add_control(self, name: str) -> None: ...

    @abstractmethod
    def keep(self, used: set[str]) -> None:
        """Drop all but these tokens, and what it takes to reach them and to spell any text."""

    @abstractmethod
    def result(self) -> Splitter: ...


def editor_for(splitter: Splitter) -> Editor:
    if isinstance(splitter, Subwords):
        return _SentencePieceEditor(splitter)
    if isinstance(splitter, Imported):
        return ImportedEditor(splitter)
    return _ListEditor(splitter)


class _ListEditor(Editor):
    joins_pieces = False

    def __init__(self, splitter: Splitter) -> None:
        self._tokens = list(splitter.tokens)
        self._lower = splitter.lower if isinstance(splitter, Words) else None

    def symbols(self, word: str) -> list[str]:
        return list(word) if self._lower is None else [word.lower() if self._lower else word]

    def add(self, token: str, parts: Pair | None = None) -> None:
        self._tokens.append(token)

    add_control = add  # type: ignore[assignment]

    def keep(self, used: set[str]) -> None:
        self._tokens = [token for token in self._tokens if token in used]

    def result(self) -> Splitter:
        return Characters(self._tokens) if self._lower is None else Words(self._tokens, self._lower)


class _SentencePieceEditor(Editor):
    def __init__(self, splitter: Subwords) -> None:
        self._splitter, self._model = splitter, splitter.description()
        self._types = self._model.SentencePiece
        self._is_bpe = splitter.is_bpe
        self._scores = {p.piece: p.score for p in self._model.pieces if p.type == p.NORMAL}
        self._lowest, self._bonuses = min(self._scores.values()), _merge_bonuses()

    def symbols(self, word: str) -> list[str]:
        return list(self._splitter.processor.normalize(word))

    def add(self, token: str, parts: Pair | None = None) -> None:
        if self._is_bpe:
            self._lowest -= 1  # it merges after all others
        score = self._lowest
        if parts and not self._is_bpe:
            score = sum(self._scores.get(part, self._lowest) for part in parts)
            score += next(self._bonuses)
        self._scores[token] = score
        self._model.pieces.add(piece=token, score=score, type=self._types.NORMAL)

    def add_control(self, name: str) -> None:
        self._model.pieces.add(piece=name, score=0, type=self._types.CONTROL)

    def keep(self, used: set[str]) -> None:
        def rank(pair: Pair) -> float | None:
            score = self._scores.get("".join(pair))
            return None if score is None else -score

        kept = used | _alphabet(used, self._scores, bool(self._splitter.byte_ids))
        if self._is_bpe:
            kept.update(*(merge_steps(token, rank) for token in used))
        pieces = [p for p in self._model.pieces if p.type != p.NORMAL or p.piece in kept]
        self._model.ClearField("pieces")
        self._model.pieces.extend(pieces)

    def result(self) -> Splitter:
        if hasattr(self._model, "self_test_data"):  # older releases would check it, and fail
            self._model.ClearField("self_test_data")
        return Subwords(self._model.SerializeToString())


def _alphabet(used: set[str], known: Iterable[str], has_bytes: bool) -> set[str]:
    """The characters to keep: all, unless bytes can spell those of other scripts."""
    if has_bytes:
        return {*_ASCII, *"".join(used)}
    return {token for token in known if len(token) == 1}


class ImportedEditor(Editor):
    def __init__(self, splitter: Imported) -> None:
        self._backend, self._has_bytes = splitter.backend, bool(splitter.byte_ids)
        self.spec, self.names = splitter.parts()
        self._model, self._tokens = self.spec["model"], tokens_of(self.spec)
        self._type, self._prefix = self._model["type"], self._model.get("continuing_subword_prefix")
        self._scores = dict(self._model["vocab"]) if self._type == "Unigram" else {}
        self._lowest = min((s for s in self._scores.values() if s > UNLIKELY), default=0)
        self._bonuses = _merge_bonuses()
        self.joins_pieces = self._type != "WordLevel"
        self.spells_bytes = "ByteLevel" in str(self.spec["pre_tokenizer"])

    def symbols(self, word: str) -> list[str]:
        self._refuse_affixes()
        normalizer, cutter = self._backend.normalizer, self._backend.pre_tokenizer
        word = normalizer.normalize_str(word) if normalizer else word
        parts = [part for part, _ in cutter.pre_tokenize_str(word)] if cutter else [word]
        if not self.joins_pieces:
            return parts
        prefix = self._prefix or ""
        return [prefix * (n > 0) + each for part in parts for n, each in enumerate(part)]

    def _refuse_affixes(self) -> None:
        if self._type == "BPE" and (self._prefix or self._model.get("end_of_word_suffix")):
            raise OptionError(
                "this model's BPE marks the ends of words, and cannot be extended or trimmed. "
                "Leave out --extend-vocab and --trim-vocab."
            )

    def joined(self, left: str, right: str) -> str:
        return left + right.removeprefix(self._prefix or "")

    def add(self, token: str, parts: Pair | None = None) -> None:
        self._tokens.append(token)
        scores = [self._scores.get(part, self._lowest) for part in parts or [token]]
        self._scores[token] = sum(scores) + next(self._bonuses)
        if parts and self._type == "BPE":
            self._model["merges"].append(list(parts))

    def add_control(self, name: str) -> None:
        self._tokens.append(name)
        self.spec["added_tokens"].append(
            special_token(name, len(self._tokens) - 1, name == "<mask>")
        )
        if name in SPECIALS:
            self.names[name] = name

    def keep(self, used: set[str]) -> None:
        self._refuse_affixes()
        if self._type == "Unigram" and not self._has_bytes:
            self._fall_back_to_bytes()
        kept = {*used, *BYTE_TOKENS, *(added["content"] for added in self.spec["added_tokens"])}
        if self.joins_pieces:
            kept |= _alphabet(used, self._tokens, self._has_bytes)
        if self._prefix:
            kept |= {t for t in self._tokens if len(t.removeprefix(self._prefix)) == 1}
        if self._type == "BPE":
            ranks = {(a, b): rank for rank, (a, b) in enumerate(self._model["merges"])}
            kept.update(*(merge_steps(token, ranks.get) for token in used))
            self._model["merges"] = [[a, b] for a, b in ranks if {a, b, a + b} <= kept]
        unknown = self._model.get("unk_id")
        if unknown is not None:
            self._model["unk_id"] = sum(token in kept for token in self._tokens[:unknown])
        self._tokens = [token for token in self._tokens if token in kept]

    def _fall_back_to_bytes(self) -> None:
        """256 new rows spell any text, where XLM-R's characters would take over 13,000."""
        self._has_bytes = self._model["byte_fallback"] = True
        self._tokens += [token for token in BYTE_TOKENS if token not in self._scores]
        decoders = filter(None, [{"type": "ByteFallback"}, self.spec["decoder"]])
        self.spec["decoder"] = {"type": "Sequence", "decoders": list(decoders)}

    def finish(self) -> None:
        """Bring the ids in `spec` into line with the list of tokens."""
        ids = {token: i for i, token in enumerate(self._tokens)}
        scored = [[token, self._scores.get(token, UNLIKELY)] for token in self._tokens]
        self._model["vocab"] = scored if self._type == "Unigram" else ids
        for added in self.spec["added_tokens"]:
            added["id"] = ids[added["content"]]
        _renumber(self.spec["post_processor"] or {}, ids)

    def result(self) -> Splitter:
        self.finish()
        return Imported.of(self.spec, self.names)


def special_token(name: str, token_id: int, takes_space: bool = False) -> dict[str, Any]:
    """An entry of tokenizer.json's `added_tokens`."""
    rules = {"single_word": False, "lstrip": takes_space, "rstrip": False, "normalized": False}
    return {"id": token_id, "content": name, **rules, "special": True}


def _renumber(processor: dict[str, Any], ids: dict[str, int]) -> None:
    inner: Sequence[dict[str, Any]] = processor.get("processors", ())
    for each in inner:
        _renumber(each, ids)
    for name in processor.keys() & {"cls", "sep"}:
        processor[name][1] = ids[processor[name][0]]
    for special in processor.get("special_tokens", {}).values():
        special["ids"] = [ids[token] for token in special["tokens"]]

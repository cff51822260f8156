"""Adding tokens to a vocabulary and removing them, with one editor for each kind of splitter."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from xlm.errors import OptionError
from xlm.finetune.merges import Pair, pieces_on_the_way
from xlm.text.imported import BYTE_TOKENS, Imported, special_token, tokens_of
from xlm.text.splitters import SPECIALS, Characters, Splitter, Subwords, Words
from xlm.text.tokenizer import MASK

UNLIKELY = -1e4  # the score of a unigram piece that text should never be split into
# The diacritics of the Latin, Greek and Cyrillic scripts. Other scripts' marks are often vowels.
ACCENTS = "[\u0300-\u036f]"
# Digits, punctuation and Latin names turn up in any language, so trimming keeps these.
_VISIBLE_ASCII = frozenset(chr(code) for code in range(ord("!"), ord("~") + 1))


class Editor(ABC):
    """Edits a copy of a splitter's vocabulary. Tokens are added at the end, so no id changes."""

    joins_pieces = True  # whether longer pieces can be made of shorter ones
    spells_bytes = False  # whether a piece's characters stand for bytes

    @abstractmethod
    def symbols(self, word: str) -> list[str]:
        """Split `word` into its smallest possible tokens, whether in the vocabulary or not."""

    def joined(self, left: str, right: str) -> str:
        """Return the piece that two adjacent pieces merge into."""
        return left + right

    def strip_accents(self) -> None:
        """Drop the `ACCENTS` from all text, before it is split."""
        raise OptionError(
            "--strip-accents is for a published model's vocabulary. Leave it out, since one that "
            "xlm learnt has tokens for its own text's accents."
        )

    @abstractmethod
    def add(self, token: str, parts: Pair | None = None) -> None:
        """Append a token: one of the `symbols`, or the merge of two existing `parts`."""

    @abstractmethod
    def add_control(self, name: str) -> None:
        """Append a special token, which text never encodes to."""

    @abstractmethod
    def keep(self, used: set[str]) -> None:
        """Keep only `used`, their intermediate merges, and the alphabet to encode any text."""

    @abstractmethod
    def result(self) -> Splitter:
        """Return a splitter with the edits so far."""


def editor_for(splitter: Splitter) -> Editor:
    if isinstance(splitter, Subwords):
        return _SentencePieceEditor(splitter)
    if isinstance(splitter, Imported):
        return ImportedEditor(splitter)
    return _ListEditor(splitter)


def _merge_bonuses() -> Iterator[float]:
    """Yield the small, decreasing amounts by which a new unigram piece outscores its two parts.

    The piece then replaces its parts, and the earlier of two overlapping merges wins.
    """
    for n in itertools.count(2):
        yield 0.1 / math.log2(n)


def _alphabet_to_keep(used: set[str], tokens: Iterable[str], has_bytes: bool) -> set[str]:
    """Return the characters to keep: all, or with byte fallback only ASCII and those in use."""
    if has_bytes:
        return set("".join(used)) | _VISIBLE_ASCII
    return {token for token in tokens if len(token) == 1}


class _ListEditor(Editor):
    """Edits a vocabulary of words or of characters."""

    joins_pieces = False

    def __init__(self, splitter: Splitter) -> None:
        self._splitter = splitter
        self._tokens = list(splitter.tokens)

    def symbols(self, word: str) -> list[str]:
        if isinstance(self._splitter, Words):
            return [self._splitter.folded(word)]
        return list(word)

    def add(self, token: str, parts: Pair | None = None) -> None:
        self._tokens.append(token)

    def add_control(self, name: str) -> None:
        self._tokens.append(name)

    def keep(self, used: set[str]) -> None:
        self._tokens = [token for token in self._tokens if token in used]

    def result(self) -> Splitter:
        if isinstance(self._splitter, Words):
            return Words(self._tokens, self._splitter.lower, self._splitter.capitals)
        return Characters(self._tokens)


class _SentencePieceEditor(Editor):
    """Edits a sentencepiece model, through its protobuf message.

    A unigram piece's score is its log-probability. A BPE model has no list of merges: any two
    pieces merge if their concatenation is a piece, and the one with the highest score goes first.
    """

    def __init__(self, splitter: Subwords) -> None:
        self._splitter = splitter
        self._model = splitter.description()
        self._piece_types = self._model.SentencePiece
        self._scores: dict[str, float] = {}
        for entry in self._model.pieces:
            if entry.type == entry.NORMAL:
                self._scores[entry.piece] = entry.score
        self._lowest_score = min(self._scores.values())
        self._bonuses = _merge_bonuses()

    def symbols(self, word: str) -> list[str]:
        return list(self._splitter.processor.normalize(word))

    def add(self, token: str, parts: Pair | None = None) -> None:
        if self._splitter.is_bpe:
            self._lowest_score -= 1  # The new piece merges after all others.
            score = self._lowest_score
        elif parts:
            score = sum(self._scores.get(part, self._lowest_score) for part in parts)
            score += next(self._bonuses)
        else:
            score = self._lowest_score
        self._scores[token] = score
        self._model.pieces.add(piece=token, score=score, type=self._piece_types.NORMAL)

    def add_control(self, name: str) -> None:
        self._model.pieces.add(piece=name, score=0, type=self._piece_types.CONTROL)

    def keep(self, used: set[str]) -> None:
        kept = used | _alphabet_to_keep(used, self._scores, bool(self._splitter.byte_ids))
        if self._splitter.is_bpe:
            for token in used:
                kept |= pieces_on_the_way(token, self._merge_rank)

        entries = []
        for entry in self._model.pieces:
            # The entries of other types are special tokens and bytes.
            if entry.type != entry.NORMAL or entry.piece in kept:
                entries.append(entry)
        self._model.ClearField("pieces")
        self._model.pieces.extend(entries)

    def _merge_rank(self, pair: Pair) -> float | None:
        score = self._scores.get("".join(pair))
        return None if score is None else -score

    def result(self) -> Splitter:
        # Older sentencepiece releases check these stored examples, which now split differently.
        if hasattr(self._model, "self_test_data"):
            self._model.ClearField("self_test_data")
        return Subwords(self._model.SerializeToString())


class ImportedEditor(Editor):
    """Edits the tokenizer.json of a Hugging Face model: BPE, Unigram, WordPiece or WordLevel."""

    def __init__(self, splitter: Imported) -> None:
        self.spec, self.names = splitter.parts()
        self._backend = splitter.backend
        self._has_bytes = bool(splitter.byte_ids)
        self._tokens = tokens_of(self.spec)
        self._model = self.spec["model"]
        self._type = self._model["type"]
        # WordPiece marks the pieces inside a word, usually with ##.
        self._inner_prefix: str = self._model.get("continuing_subword_prefix") or ""
        self.joins_pieces = self._type != "WordLevel"
        self.spells_bytes = "ByteLevel" in str(self.spec["pre_tokenizer"])

        # Only a unigram model has scores.
        self._scores = dict(self._model["vocab"]) if self._type == "Unigram" else {}
        real_scores = [score for score in self._scores.values() if score > UNLIKELY]
        self._lowest_score = min(real_scores, default=0)
        self._bonuses = _merge_bonuses()

    def symbols(self, word: str) -> list[str]:
        self._refuse_affixes()
        pre_tokens = self._pre_tokenize(word)
        if not self.joins_pieces:
            return pre_tokens
        symbols = []
        for pre_token in pre_tokens:
            for index, character in enumerate(pre_token):
                symbols.append(character if index == 0 else self._inner_prefix + character)
        return symbols

    def _pre_tokenize(self, word: str) -> list[str]:
        """Return the parts of `word` as the tokenizer's model sees them."""
        if self._backend.normalizer:
            word = self._backend.normalizer.normalize_str(word)
        if not self._backend.pre_tokenizer:
            return [word]
        return [part for part, _offsets in self._backend.pre_tokenizer.pre_tokenize_str(word)]

    def _refuse_affixes(self) -> None:
        if self._type == "BPE" and (self._inner_prefix or self._model.get("end_of_word_suffix")):
            raise OptionError(
                "this model's BPE marks the ends of words, and cannot be extended or trimmed. "
                "Leave out --extend-vocab and --trim-vocab."
            )

    def joined(self, left: str, right: str) -> str:
        return left + right.removeprefix(self._inner_prefix)

    def strip_accents(self) -> None:
        # NFD makes each accent a character of its own, and NFC restores what is left.
        steps: list[dict[str, Any]] = [
            {"type": "NFD"},
            {"type": "Replace", "pattern": {"Regex": ACCENTS}, "content": ""},
            {"type": "NFC"},
        ]
        if self.spec["normalizer"]:
            steps.append(self.spec["normalizer"])
        self.spec["normalizer"] = {"type": "Sequence", "normalizers": steps}

    def add(self, token: str, parts: Pair | None = None) -> None:
        self._tokens.append(token)
        if self._type == "Unigram":
            score = sum(self._scores.get(part, self._lowest_score) for part in parts or [token])
            self._scores[token] = score + next(self._bonuses)
        elif self._type == "BPE" and parts:
            self._model["merges"].append(list(parts))

    def add_control(self, name: str) -> None:
        # A word's first piece holds its space, so a mask for it must take that space too.
        entry = special_token(name, len(self._tokens), takes_space=name == MASK)
        self.spec["added_tokens"].append(entry)
        self._tokens.append(name)
        if name in SPECIALS:
            self.names[name] = name

    def keep(self, used: set[str]) -> None:
        self._refuse_affixes()
        if self._type == "Unigram" and not self._has_bytes:
            self._fall_back_to_bytes()

        kept = used | self._tokens_for_any_text(used)
        if self._type == "BPE":
            kept |= self._intermediate_pieces(used)
            self._keep_merges(kept)
        # A unigram model names its <unk> by id, and that id moves down.
        unk_id = self._model.get("unk_id")
        if unk_id is not None:
            kept_before_unk = [token for token in self._tokens[:unk_id] if token in kept]
            self._model["unk_id"] = len(kept_before_unk)
        self._tokens = [token for token in self._tokens if token in kept]

    def _fall_back_to_bytes(self) -> None:
        """Add byte fallback: 256 rows encode any text, where XLM-R's characters take 13,000."""
        self._has_bytes = True
        self._model["byte_fallback"] = True
        self._tokens += [token for token in BYTE_TOKENS if token not in self._scores]
        decoders = [{"type": "ByteFallback"}]
        if self.spec["decoder"]:
            decoders.append(self.spec["decoder"])
        self.spec["decoder"] = {"type": "Sequence", "decoders": decoders}

    def _tokens_for_any_text(self, used: set[str]) -> set[str]:
        """Return the added tokens, and the bytes and characters that spell unseen words."""
        tokens = set(BYTE_TOKENS)
        for added in self.spec["added_tokens"]:
            tokens.add(added["content"])
        if self.joins_pieces:
            tokens |= _alphabet_to_keep(used, self._tokens, self._has_bytes)
        if self._inner_prefix:
            for token in self._tokens:
                if len(token.removeprefix(self._inner_prefix)) == 1:
                    tokens.add(token)
        return tokens

    def _merge_ranks(self) -> dict[Pair, int]:
        return {(left, right): rank for rank, (left, right) in enumerate(self._model["merges"])}

    def _intermediate_pieces(self, used: set[str]) -> set[str]:
        ranks = self._merge_ranks()
        pieces: set[str] = set()
        for token in used:
            pieces |= pieces_on_the_way(token, ranks.get)
        return pieces

    def _keep_merges(self, kept: set[str]) -> None:
        merges = []
        for left, right in self._merge_ranks():
            if left in kept and right in kept and left + right in kept:
                merges.append([left, right])
        self._model["merges"] = merges

    def finish(self) -> None:
        """Renumber the ids in `spec` to match the list of tokens."""
        id_of = {token: token_id for token_id, token in enumerate(self._tokens)}
        if self._type == "Unigram":
            scored = [[token, self._scores.get(token, UNLIKELY)] for token in self._tokens]
            self._model["vocab"] = scored
        else:
            self._model["vocab"] = id_of
        for added in self.spec["added_tokens"]:
            added["id"] = id_of[added["content"]]
        if self.spec["post_processor"]:
            _renumber_processor(self.spec["post_processor"], id_of)

    def result(self) -> Splitter:
        self.finish()
        return Imported.of(self.spec, self.names)


def _renumber_processor(processor: dict[str, Any], id_of: dict[str, int]) -> None:
    """Update the ids of the special tokens that a post-processor puts around a text."""
    # A Sequence holds other processors.
    for inner in processor.get("processors", ()):
        _renumber_processor(inner, id_of)
    # BERT's and RoBERTa's processors hold two entries of the form [token, id].
    for role in ("cls", "sep"):
        if role in processor:
            token, _ = processor[role]
            processor[role] = [token, id_of[token]]
    # A template holds a table of the tokens that it uses.
    for special in processor.get("special_tokens", {}).values():
        special["ids"] = [id_of[token] for token in special["tokens"]]

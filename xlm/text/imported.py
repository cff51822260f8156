"""A Hugging Face tokenizer as a `Splitter`, and an editor that adds and removes its tokens."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from xlm.errors import OptionError, require
from xlm.finetune.editors import (
    ACCENTS,
    UNLIKELY,
    Editor,
    Pair,
    kept_alphabet,
    merge_bonuses,
    merge_steps,
)
from xlm.text.splitters import SPACE_MARK, SPECIALS, Frame, Splitter

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_UNTYPABLE = "\ufeff"  # normalised text never contains it


def tokens_of(spec: dict[str, Any]) -> list[str]:
    """The tokens of a tokenizer.json, in id order."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        by_id = {i: token for token, i in vocab.items()}
    else:
        by_id = {i: token for i, (token, _) in enumerate(vocab)}
    by_id |= {added["id"]: added["content"] for added in spec["added_tokens"]}
    if len(by_id) != max(by_id) + 1:
        raise ValueError("some ids of its vocabulary have no token")
    return [by_id[i] for i in range(len(by_id))]


class Imported(Splitter):
    kind = "huggingface"

    def __init__(self, model: bytes) -> None:
        """`model` is JSON: the `spec` of a tokenizer.json, and its `names` for xlm's SPECIALS."""
        tokenizers = require("tokenizers", "a Hugging Face vocabulary")
        self._model = model
        spec, names = self.parts()
        self.tokens = tokens_of(spec)
        ids = {token: i for i, token in enumerate(self.tokens)}
        self.roles = {role: ids[token] for role, token in names.items()}
        specials = [added["content"] for added in spec["added_tokens"] if added["special"]]
        self.roles |= {token: ids[token] for token in specials if token not in names.values()}
        if spec["model"].get("byte_fallback") and ids.keys() >= {*BYTE_TOKENS}:
            self.byte_ids = [ids[token] for token in BYTE_TOKENS]
        self._inner_prefix = spec["model"].get("continuing_subword_prefix") or ""
        _hide_from_text(spec, specials)
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.backend.encode_special_tokens = True
        self.frame = self._find_frame()
        # Such a tokenizer starts every text with a space; a newline can take it instead.
        newline = self._encode(["\n"])[0]
        adds_space = len(newline) > 1 and self.tokens[newline[0]] == SPACE_MARK
        self._newline = newline if adds_space else []

    @classmethod
    def of(cls, spec: dict[str, Any], names: dict[str, str]) -> "Imported":
        return cls(json.dumps({"spec": spec, "names": names}, ensure_ascii=False).encode())

    def parts(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return a copy of the `spec` and `names` that were passed to `of`."""
        parts = json.loads(self._model)
        return parts["spec"], parts["names"]

    def _find_frame(self) -> Frame:
        def around(*texts: str) -> list[tuple[int, ...]]:
            encoding = self.backend.encode(*texts)
            gaps: list[tuple[int, ...]] = [()]
            for token, added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
                gaps[-1:] = [(*gaps[-1], token)] if added else [gaps[-1], ()]
            return gaps

        single, pair = around("a"), around("a", "a")
        return Frame(single[0], pair[len(pair) // 2], single[-1])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [
            each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        if continued and self._newline:
            return [ids[len(self._newline) :] for ids in self._encode(["\n" + t for t in texts])]
        return self._encode(texts)

    def encode_parts(self, text: str) -> list[list[int]]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        placed = zip(encoding.word_ids, encoding.ids, strict=True)
        parts = [[i for _, i in part] for _, part in groupby(placed, key=lambda each: each[0])]
        # The space that the tokenizer puts before a text is no part of it.
        return [parts[0][1:], *parts[1:]] if self._doubles_space(encoding.ids) else parts

    def _doubles_space(self, ids: Sequence[int]) -> bool:
        first, second, *_ = [*(self.tokens[i] for i in ids), "", ""]
        return first == SPACE_MARK and second.startswith(SPACE_MARK)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text.replace(_UNTYPABLE, "").removeprefix(self._inner_prefix)

    def starts_word(self, token_id: int) -> bool:
        token = self.tokens[token_id]
        return token[0] == SPACE_MARK or self.decode([token_id]).startswith(" ")

    def to_bytes(self) -> bytes:
        return self._model


def _hide_from_text(spec: dict[str, Any], specials: Sequence[str]) -> None:
    """Keep unigram and word models from matching special tokens in text, as they otherwise do."""
    model = spec["model"]
    hidden = {token: _UNTYPABLE + token for token in specials if token != model.get("unk_token")}
    if model["type"] == "Unigram":
        model["vocab"] = [(hidden.get(token, token), score) for token, score in model["vocab"]]
    elif model["type"] == "WordLevel":
        model["vocab"] = {hidden.get(token, token): i for token, i in model["vocab"].items()}
    else:
        return
    for added in spec["added_tokens"]:
        if added["content"] in hidden:  # a normaliser might take the mark off again
            added |= {"content": hidden[added["content"]], "normalized": False}


class ImportedEditor(Editor):
    def __init__(self, splitter: Imported) -> None:
        self._backend, self._has_bytes = splitter.backend, bool(splitter.byte_ids)
        self.spec, self.names = splitter.parts()
        self._model, self._tokens = self.spec["model"], tokens_of(self.spec)
        self._type, self._prefix = self._model["type"], self._model.get("continuing_subword_prefix")
        self._scores = dict(self._model["vocab"]) if self._type == "Unigram" else {}
        self._lowest = min((s for s in self._scores.values() if s > UNLIKELY), default=0)
        self._bonuses = merge_bonuses()
        self.joins_pieces = self._type != "WordLevel"
        self.spells_bytes = "ByteLevel" in str(self.spec["pre_tokenizer"])

    def symbols(self, word: str) -> list[str]:
        self._refuse_affixes()
        normalizer, pretok = self._backend.normalizer, self._backend.pre_tokenizer
        word = normalizer.normalize_str(word) if normalizer else word
        parts = [part for part, _ in pretok.pre_tokenize_str(word)] if pretok else [word]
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

    def strip_accents(self) -> None:
        dropping = {"type": "Replace", "pattern": {"Regex": ACCENTS}, "content": ""}
        steps = [{"type": "NFD"}, dropping, {"type": "NFC"}, self.spec["normalizer"]]
        self.spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}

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
            kept |= kept_alphabet(used, self._tokens, self._has_bytes)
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
        """Add byte fallback: 256 rows encode any text, where XLM-R's characters take 13,000."""
        self._has_bytes = self._model["byte_fallback"] = True
        self._tokens += [token for token in BYTE_TOKENS if token not in self._scores]
        decoders = filter(None, [{"type": "ByteFallback"}, self.spec["decoder"]])
        self.spec["decoder"] = {"type": "Sequence", "decoders": list(decoders)}

    def finish(self) -> None:
        """Renumber the ids in `spec` to match the list of tokens."""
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
    """Return an entry for tokenizer.json's `added_tokens`."""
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

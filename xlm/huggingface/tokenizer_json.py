"""Writing a tokenizer.json that gives the same token ids as xlm's tokenizer."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from xlm.errors import require
from xlm.finetune.editors import UNLIKELY, ImportedEditor
from xlm.huggingface.convert import Unsupported
from xlm.text.imported import Imported, special_token
from xlm.text.splitters import SPACE_MARK, TURKIC, Characters, Subwords, Words
from xlm.text.tokenizer import Tokenizer

Spec = dict[str, Any]
Template = Sequence[int | str]  # the ids of special tokens, and A and B for the texts


def tokenizer_json(
    tokenizer: Tokenizer, size: int, templates: tuple[Template, Template] | None
) -> str:
    """Serialize the first `size` tokens. `templates` are for a text and a pair; None keeps them."""
    splitter = tokenizer.splitter
    if isinstance(splitter, Imported):
        spec = _imported(splitter, tokenizer.tokens[len(splitter.tokens) : size])
    else:
        spec = (
            _subwords(tokenizer, splitter) if isinstance(splitter, Subwords) else _listed(tokenizer)
        )
        first = [_replace("\ufeff", ""), {"type": "NFC"}]  # as xlm normalises text
        spec["normalizer"] = {"type": "Sequence", "normalizers": first + spec["normalizer"]}
        # A word's first piece holds its space, so a mask for it must take that space too.
        mask = None if isinstance(splitter, Characters) else tokenizer.mask_id
        controls = sorted({*tokenizer.controls.values()})
        spec["added_tokens"] = [special_token(tokenizer.tokens[i], i, i == mask) for i in controls]
    if templates:
        spec["post_processor"] = _processor(tokenizer, *templates)
    backend = require("tokenizers", "exporting").Tokenizer.from_str(json.dumps(spec))
    return str(backend.to_str())


def _imported(splitter: Imported, added: Sequence[str]) -> Spec:
    editor = ImportedEditor(splitter)
    if added:
        for name in added:
            editor.add_control(name)
        editor.finish()
    return editor.spec


def _replace(pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _listed(tokenizer: Tokenizer) -> Spec:
    vocabulary = {
        "vocab": {token: i for i, token in enumerate(tokenizer.tokens)},
        "unk_token": tokenizer.tokens[tokenizer.unk_id],
    }
    if not isinstance(tokenizer.splitter, Words):
        model = {"type": "BPE", **vocabulary, "merges": [], "fuse_unk": False}
        return {"normalizer": [], "model": model, "decoder": {"type": "Fuse"}}
    # Python, unlike tokenizers, knows a final sigma, and splits at four control characters.
    final_sigma = _replace(r"(?<=\p{Cased})Σ(?!\p{Case_Ignorable}*\p{Cased})", "ς")
    turkic = [_replace(capital, TURKIC[capital]) for capital in tokenizer.splitter.capitals]
    lower = [*turkic, final_sigma, {"type": "Lowercase"}] if tokenizer.splitter.lower else []
    return {
        "normalizer": [_replace(r"[\x1c-\x1f]", " "), *lower],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", **vocabulary},
    }


def _subwords(tokenizer: Tokenizer, splitter: Subwords) -> Spec:
    described = splitter.description()
    training, rules = described.trainer_spec, described.normalizer_spec
    if training.model_type not in (training.BPE, training.UNIGRAM):
        raise Unsupported("its sentencepiece model is neither BPE nor unigram")
    if training.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise Unsupported("its sentencepiece model does not put spaces before words")
    if any(piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in described.pieces):
        raise Unsupported("its sentencepiece model has user-defined or unused symbols")
    scores = {piece.piece: piece.score for piece in described.pieces if piece.type == piece.NORMAL}
    if training.model_type == training.BPE:
        model = {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokenizer.tokens)},
            "merges": _merges(scores),
            "unk_token": tokenizer.tokens[tokenizer.unk_id],
            "fuse_unk": True,
        }
    else:
        vocab = [[token, scores.get(token, UNLIKELY)] for token in tokenizer.tokens]
        model = {"type": "Unigram", "vocab": vocab, "unk_id": tokenizer.unk_id}
    normalizers = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace(r" +(?= |\z)", ""))
    scheme = "first" if rules.add_dummy_prefix else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}
    strip = {"type": "Strip", "content": " ", "start": int(rules.add_dummy_prefix), "stop": 0}
    decoders = [_replace(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    pre_tokenizers: list[Spec] = [spaces | {"split": False}]
    if model["type"] == "Unigram" and splitter.byte_ids:  # which would take <0x41> for a byte
        inside = {"pattern": {"Regex": "(?<=<0)x(?=[0-9A-F]{2}>)"}, "invert": False}
        pre_tokenizers.append({"type": "Split", "behavior": "MergedWithNext", **inside})
    return {
        "normalizer": normalizers,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": model | {"byte_fallback": bool(splitter.byte_ids)},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return BPE merges as sentencepiece makes them: any two halves of a piece, by its score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _processor(tokenizer: Tokenizer, single: Template, pair: Template) -> Spec:
    def entries(template: Template) -> list[Spec]:
        second = template.index("B") if "B" in template else len(template)
        return [
            {"Sequence": {"id": part, "type_id": int(place >= second)}}
            if isinstance(part, str)
            else {"SpecialToken": {"id": tokenizer.tokens[part], "type_id": int(place >= second)}}
            for place, part in enumerate(template)
        ]

    controls = {tokenizer.tokens[i]: i for i in (*single, *pair) if isinstance(i, int)}
    return {
        "type": "TemplateProcessing",
        "single": entries(single),
        "pair": entries(pair),
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in controls.items()},
    }

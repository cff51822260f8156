"""Writing a tokenizer.json that gives the same token ids as xlm's tokenizer.

The `tokenizers` library runs a text through the file's normalizer, pre-tokenizer, model and
post-processor, and ids back through its decoder. Each is described by a JSON object, a `Spec`.
"""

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
Template = Sequence[int | str]  # the ids of special tokens, and "A" and "B" for the texts

_BYTE_ORDER_MARK = "\ufeff"
# Python's lower() writes a capital sigma at the end of a word as ς; tokenizers always writes σ.
_FINAL_SIGMA = r"(?<=\p{Cased})Σ(?!\p{Case_Ignorable}*\p{Cased})"
# Python's split() takes these four control characters for white space; tokenizers does not.
_SEPARATOR_CONTROLS = r"[\x1c-\x1f]"
_EXTRA_SPACES = r" +(?= |\z)"  # all but the last of a run of spaces, and those that end the text
_INSIDE_BYTE_TOKEN = "(?<=<0)x(?=[0-9A-F]{2}>)"  # the x of a text such as <0x41>


def tokenizer_json(
    tokenizer: Tokenizer, size: int, templates: tuple[Template, Template] | None
) -> str:
    """Serialize the first `size` tokens. `templates` are for a text and a pair; None keeps them."""
    splitter = tokenizer.splitter
    if isinstance(splitter, Imported):
        spec = _imported_spec(splitter, added=tokenizer.tokens[len(splitter.tokens) : size])
    else:
        spec = _native_spec(tokenizer)
    if templates:
        single, pair = templates
        spec["post_processor"] = _post_processor(tokenizer, single, pair)
    # The library checks the description, and fills in what it leaves out.
    backend = require("tokenizers", "exporting").Tokenizer.from_str(json.dumps(spec))
    return str(backend.to_str())


def _imported_spec(splitter: Imported, added: Sequence[str]) -> Spec:
    editor = ImportedEditor(splitter)
    if added:
        for token in added:
            editor.add_control(token)
        editor.finish()
    return editor.spec


def _native_spec(tokenizer: Tokenizer) -> Spec:
    """Describe a vocabulary of subwords, words or characters."""
    splitter = tokenizer.splitter
    if isinstance(splitter, Subwords):
        spec = _subword_spec(tokenizer, splitter)
    elif isinstance(splitter, Words):
        spec = _word_spec(tokenizer, splitter)
    else:
        spec = _character_spec(tokenizer)

    spec["added_tokens"] = []
    for token_id in sorted(set(tokenizer.controls.values())):
        # A word's first piece holds its space, so a mask for it must take that space too.
        takes_space = token_id == tokenizer.mask_id and not isinstance(splitter, Characters)
        token = tokenizer.tokens[token_id]
        spec["added_tokens"].append(special_token(token, token_id, takes_space))
    return spec


def _replace(pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _normalizer(steps: list[Spec]) -> Spec:
    """Return a normalizer that does what xlm does to every text, and then `steps`."""
    first_steps = [_replace(_BYTE_ORDER_MARK, ""), {"type": "NFC"}]
    return {"type": "Sequence", "normalizers": first_steps + steps}


def _vocabulary(tokenizer: Tokenizer) -> Spec:
    return {
        "vocab": {token: i for i, token in enumerate(tokenizer.tokens)},
        "unk_token": tokenizer.tokens[tokenizer.unk_id],
    }


# Characters and words


def _character_spec(tokenizer: Tokenizer) -> Spec:
    # BPE without merges leaves a text in single characters.
    model = {"type": "BPE", **_vocabulary(tokenizer), "merges": [], "fuse_unk": False}
    return {"normalizer": _normalizer([]), "model": model, "decoder": {"type": "Fuse"}}


def _word_spec(tokenizer: Tokenizer, splitter: Words) -> Spec:
    steps = [_replace(_SEPARATOR_CONTROLS, " ")]
    if splitter.lower:
        for capital in splitter.capitals:
            steps.append(_replace(capital, TURKIC[capital]))
        steps.append(_replace(_FINAL_SIGMA, "ς"))
        steps.append({"type": "Lowercase"})
    return {
        "normalizer": _normalizer(steps),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", **_vocabulary(tokenizer)},
    }


# Subwords


def _subword_spec(tokenizer: Tokenizer, splitter: Subwords) -> Spec:
    proto = splitter.description()  # sentencepiece's ModelProto
    _check_exportable(proto)
    model = _subword_model(tokenizer, proto)
    model["byte_fallback"] = bool(splitter.byte_ids)

    # sentencepiece may put a space before the text, so that its first word is like any other.
    adds_space = proto.normalizer_spec.add_dummy_prefix
    mark_spaces = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": "first" if adds_space else "never",
        "split": False,
    }
    pre_tokenizers: list[Spec] = [mark_spaces]
    if model["type"] == "Unigram" and splitter.byte_ids:
        # Unless it is cut in two, the Unigram model takes the text <0x41> for a byte.
        cut_byte_tokens = {
            "type": "Split",
            "behavior": "MergedWithNext",
            "pattern": {"Regex": _INSIDE_BYTE_TOKEN},
            "invert": False,
        }
        pre_tokenizers.append(cut_byte_tokens)

    decoders = [
        _replace(SPACE_MARK, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1 if adds_space else 0, "stop": 0},
    ]
    return {
        "normalizer": _subword_normalizer(proto.normalizer_spec),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": model,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _check_exportable(proto: Any) -> None:
    """Refuse what tokenizers cannot imitate. Only a model from elsewhere has any of this."""
    trainer = proto.trainer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise Unsupported("its sentencepiece model is neither BPE nor unigram")
    if trainer.treat_whitespace_as_suffix or not proto.normalizer_spec.escape_whitespaces:
        raise Unsupported("its sentencepiece model does not put spaces before words")
    if any(piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in proto.pieces):
        raise Unsupported("its sentencepiece model has user-defined or unused symbols")


def _subword_normalizer(rules: Any) -> Spec:
    steps = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        steps.append(_replace(_EXTRA_SPACES, ""))
    return _normalizer(steps)


def _subword_model(tokenizer: Tokenizer, proto: Any) -> Spec:
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        merges = _merges(scores)
        return {"type": "BPE", **_vocabulary(tokenizer), "merges": merges, "fuse_unk": True}
    # Special tokens and bytes have no score, and no split of a text should prefer them.
    vocab = [[token, scores.get(token, UNLIKELY)] for token in tokenizer.tokens]
    return {"type": "Unigram", "vocab": vocab, "unk_id": tokenizer.unk_id}


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return BPE merges as sentencepiece makes them: any two halves of a piece, by its score."""
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in reversed(range(1, len(piece))):
            left = piece[:cut]
            right = piece[cut:]
            if left in scores and right in scores:
                merges.append((left, right))
    return merges


# The special tokens around a text


def _post_processor(tokenizer: Tokenizer, single: Template, pair: Template) -> Spec:
    special_tokens = {}
    for part in (*single, *pair):
        if isinstance(part, int):
            token = tokenizer.tokens[part]
            special_tokens[token] = {"id": token, "ids": [part], "tokens": [token]}
    return {
        "type": "TemplateProcessing",
        "single": _template_entries(tokenizer, single),
        "pair": _template_entries(tokenizer, pair),
        "special_tokens": special_tokens,
    }


def _template_entries(tokenizer: Tokenizer, template: Template) -> list[Spec]:
    entries = []
    type_id = 0
    for part in template:
        if part == "B":
            type_id = 1  # BERT's token type, for the second text and all that follows it
        if isinstance(part, str):
            entries.append({"Sequence": {"id": part, "type_id": type_id}})
        else:
            entries.append({"SpecialToken": {"id": tokenizer.tokens[part], "type_id": type_id}})
    return entries

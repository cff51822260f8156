"""A Hugging Face tokenizer as a `Splitter`.

A `spec` is the contents of a tokenizer.json. The `names` beside it say which of its tokens plays
the role of each of xlm's SPECIALS, as in {"<eos>": "</s>"}.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from xlm.errors import require
from xlm.text.splitters import SPACE_MARK, Frame, Splitter

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_UNTYPABLE = "\ufeff"  # normalised text never contains it


def tokens_of(spec: dict[str, Any]) -> list[str]:
    """Return the tokens of a tokenizer.json, in id order."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        token_of_id = {token_id: token for token, token_id in vocab.items()}
    else:
        # A unigram model lists each token with its score.
        token_of_id = {token_id: token for token_id, (token, _) in enumerate(vocab)}
    for added in spec["added_tokens"]:
        token_of_id[added["id"]] = added["content"]
    if len(token_of_id) != max(token_of_id) + 1:
        raise ValueError("some ids of its vocabulary have no token")
    return [token_of_id[token_id] for token_id in range(len(token_of_id))]


def special_token(name: str, token_id: int, takes_space: bool = False) -> dict[str, Any]:
    """Return an entry for tokenizer.json's `added_tokens`. It may take the space before it."""
    return {
        "id": token_id,
        "content": name,
        "single_word": False,
        "lstrip": takes_space,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }


class Imported(Splitter):
    kind = "huggingface"

    def __init__(self, model: bytes) -> None:
        """`model` is a JSON object with the keys `spec` and `names`."""
        tokenizers = require("tokenizers", "a Hugging Face vocabulary")
        self._model = model
        spec, names = self.parts()
        self.tokens = tokens_of(spec)
        id_of = {token: token_id for token_id, token in enumerate(self.tokens)}

        self.roles = {role: id_of[token] for role, token in names.items()}
        specials = [added["content"] for added in spec["added_tokens"] if added["special"]]
        for token in specials:
            if token not in names.values():
                self.roles[token] = id_of[token]
        if spec["model"].get("byte_fallback") and id_of.keys() >= set(BYTE_TOKENS):
            self.byte_ids = [id_of[token] for token in BYTE_TOKENS]
        # WordPiece marks the pieces inside a word, usually with ##.
        self._inner_prefix = spec["model"].get("continuing_subword_prefix") or ""

        _hide_from_text(spec, specials)
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.backend.encode_special_tokens = True  # "<s>" in a text is encoded as text
        self.frame = self._find_frame()

        # Some tokenizers put a space before every text, which is wrong for a continued one.
        # For those, `encode` puts a newline first to take that space, and then drops its ids.
        newline_ids = self._encode_plain(["\n"])[0]
        adds_space = len(newline_ids) > 1 and self.tokens[newline_ids[0]] == SPACE_MARK
        self._newline_ids = newline_ids if adds_space else []

    @classmethod
    def of(cls, spec: dict[str, Any], names: dict[str, str]) -> "Imported":
        return cls(json.dumps({"spec": spec, "names": names}, ensure_ascii=False).encode())

    def parts(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return a copy of the `spec` and `names` that were passed to `of`."""
        parts = json.loads(self._model)
        return parts["spec"], parts["names"]

    def _find_frame(self) -> Frame:
        """See which special tokens the tokenizer puts around a text, and between two texts."""
        single = _special_runs(self.backend.encode("a"))
        pair = _special_runs(self.backend.encode("a", "a"))
        # The two texts have equally many tokens, so the middle run is the one between them.
        return Frame(opening=single[0], between=pair[len(pair) // 2], closing=single[-1])

    def _encode_plain(self, texts: list[str]) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode(self, texts: list[str], continued: bool) -> list[list[int]]:
        if not continued or not self._newline_ids:
            return self._encode_plain(texts)
        encoded = self._encode_plain(["\n" + text for text in texts])
        return [ids[len(self._newline_ids) :] for ids in encoded]

    def encode_parts(self, text: str) -> list[list[int]]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        # The tokenizers library calls a pre-token a word.
        words_and_ids = zip(encoding.word_ids, encoding.ids, strict=True)
        parts = []
        for _, word in itertools.groupby(words_and_ids, key=lambda entry: entry[0]):
            parts.append([token_id for _, token_id in word])
        if self._starts_with_two_spaces(encoding.ids):
            # The tokenizer has put the first one there, so it is no part of the text.
            del parts[0][0]
        return parts

    def _starts_with_two_spaces(self, ids: Sequence[int]) -> bool:
        if len(ids) < 2:
            return False
        return self.tokens[ids[0]] == SPACE_MARK and self.tokens[ids[1]].startswith(SPACE_MARK)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text.replace(_UNTYPABLE, "").removeprefix(self._inner_prefix)

    def starts_word(self, token_id: int) -> bool:
        token = self.tokens[token_id]
        return token[0] == SPACE_MARK or self.decode([token_id]).startswith(" ")

    def to_bytes(self) -> bytes:
        return self._model


def _special_runs(encoding: Any) -> list[tuple[int, ...]]:
    """Return the special tokens before, between and after the text's tokens. A run may be empty."""
    runs: list[tuple[int, ...]] = [()]
    for token_id, is_special in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
        if is_special:
            runs[-1] += (token_id,)
        else:
            runs.append(())
    return runs


def _hide_from_text(spec: dict[str, Any], specials: Sequence[str]) -> None:
    """Keep unigram and word models from matching special tokens in text, as they otherwise do.

    The special tokens are renamed in `spec`, to start with a character that no text has.
    """
    model = spec["model"]
    renamed = {token: _UNTYPABLE + token for token in specials if token != model.get("unk_token")}
    if model["type"] == "Unigram":
        model["vocab"] = [(renamed.get(token, token), score) for token, score in model["vocab"]]
    elif model["type"] == "WordLevel":
        model["vocab"] = {renamed.get(token, token): i for token, i in model["vocab"].items()}
    else:
        return
    for added in spec["added_tokens"]:
        if added["content"] in renamed:
            added["content"] = renamed[added["content"]]
            added["normalized"] = False  # a normaliser might take the mark off again

"""text.field: the vocabulary as a torchtext Field, for scripts that do not have xlm.

The file holds no code, only calls to names that every Python version and sentencepiece release
has. `xlm.loading` reads one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dill
import sentencepiece

from xlm.text.splitters import TURKIC, Characters, Subwords, Words
from xlm.text.tokenizer import Tokenizer


@dataclass
class _Call:
    """Unpickles as the result of `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.function, self.arguments


def dump_field(tokenizer: Tokenizer, counts: Sequence[int]) -> bytes:
    from torchtext.data import Field  # slow to import, and needed only here
    from torchtext.vocab import Vocab

    splitter = tokenizer.splitter
    field = Field(
        lower=isinstance(splitter, Words) and splitter.lower,
        batch_first=True,
        pad_token=tokenizer.tokens[tokenizer.pad_id],
        unk_token=tokenizer.tokens[tokenizer.unk_id],
    )
    if isinstance(splitter, Subwords):
        processor = _Call(sentencepiece.SentencePieceProcessor, (None, splitter.to_bytes()))
        field.tokenize = _Call(getattr, (processor, "encode_as_pieces"))
    elif isinstance(splitter, Characters):
        field.tokenize = list
    elif not isinstance(splitter, Words):
        field.tokenize = None  # splitting at spaces instead would silently give wrong ids
    field.vocab = Vocab(Counter(), specials=tokenizer.tokens)
    field.vocab.freqs = Counter({t: n for t, n in zip(tokenizer.tokens, counts, strict=True) if n})
    if isinstance(splitter, Words) and splitter.capitals:
        field.turkic_capitals = splitter.capitals
        # A Field lower-cases as Python does, so it also needs the spellings which that gives.
        upper = str.maketrans({TURKIC[capital]: capital for capital in splitter.capitals})
        for index, token in enumerate(splitter.tokens):
            for cased in (token[:1].translate(upper) + token[1:], token.translate(upper)):
                field.vocab.stoi.setdefault(cased.lower(), index)
    return bytes(dill.dumps(field, protocol=4))

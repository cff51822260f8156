"""text.field: the vocabulary as a torchtext Field, for scripts that do not have xlm.

The file holds no code, only calls to names that every Python version and sentencepiece release
has. Reading one runs nothing: each name in the pickle is replaced by an inert stub.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import dill
import sentencepiece

from xlm.text.splitters import TURKIC, UNK, Characters, Splitter, Subwords, Words, is_tag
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


class _Inert:
    """A stub for any class or function in a pickle. It records its arguments and state."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop the entries of dict subclasses: the token list says all that is needed."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type("_Inert", (_Inert,), {"name": name})


def parse_field(data: bytes) -> tuple[Tokenizer, list[int]]:
    """Return a text.field's tokenizer and token counts, or raise ValueError with the reason."""
    try:
        field = _InertUnpickler(io.BytesIO(data)).load().state
        tokens = list(field["vocab"].state["itos"])
        freqs = dict(*field["vocab"].state["freqs"].arguments)
        tokenize, lower = field["tokenize"], bool(field["lower"])
    except Exception as error:  # a pickle can fail in any way
        raise ValueError(
            "it is cut short, or is not a torchtext Field with a vocabulary"
        ) from error
    if tokenize is None:
        raise ValueError("it only lists an imported model's tokens; name the checkpoint instead")
    if not all(isinstance(token, str) for token in tokens) or UNK not in tokens:
        raise ValueError(f"its vocabulary is not a list of tokens that includes {UNK}")
    capitals = "".join(each for each in TURKIC if each in str(field.get("turkic_capitals")))
    splitter = _splitter(tokenize, tokens, lower, capitals)
    if splitter is None or field.get("preprocessing") or field.get("stop_words"):
        raise ValueError("it splits text with code of its own, which is never run")
    if splitter.tokens != tokens[: len(splitter.tokens)]:
        raise ValueError("its token list disagrees with its sentencepiece model")
    tokenizer = Tokenizer(splitter, tokens[len(splitter.tokens) :])
    return tokenizer, [freqs.get(token, 0) for token in tokenizer.tokens]


def _splitter(tokenize: Any, tokens: list[str], lower: bool, capitals: str) -> Splitter | None:
    # Language tags such as <2de> end the list; they are special tokens, not words.
    listed = list(tokens)
    while is_tag(listed[-1]):
        listed.pop()
    match getattr(tokenize, "name", None), getattr(tokenize, "arguments", ()):
        case ("_split_tokenizer", ()) | ("getattr" | "_getattr", (_, "split", *_)):
            return Words(listed, lower, capitals)
        case ("list", ()) | ("_load_type", ("list",)) if not lower:
            return Characters(listed)
        case ("getattr", (_Inert(arguments=(None, bytes() as model)), "encode_as_pieces")):
            return Subwords(model)
    return None

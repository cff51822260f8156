"""text.field: the vocabulary as a pickled torchtext Field, for scripts that do not have xlm.

The file that `dump_field` writes holds no code, only calls to names that every Python version and
sentencepiece release has. `parse_field` runs nothing, whoever wrote the file: each name in the
pickle is replaced by an inert stub.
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
    """Return the contents of a text.field. `counts` says how often each token was trained on."""
    from torchtext.data import Field  # slow to import, and needed only here
    from torchtext.vocab import Vocab

    splitter = tokenizer.splitter
    field = Field(
        lower=isinstance(splitter, Words) and splitter.lower,
        batch_first=True,
        pad_token=tokenizer.tokens[tokenizer.pad_id],
        unk_token=tokenizer.tokens[tokenizer.unk_id],
    )
    # A Field splits at white space by default, which is right only for words.
    if isinstance(splitter, Subwords):
        processor = _Call(sentencepiece.SentencePieceProcessor, (None, splitter.to_bytes()))
        field.tokenize = _Call(getattr, (processor, "encode_as_pieces"))
    elif isinstance(splitter, Characters):
        field.tokenize = list
    elif not isinstance(splitter, Words):
        field.tokenize = None  # an imported tokenizer: failing is better than giving wrong ids

    # Passing every token as a special one keeps the ids, where a Vocab would sort by count.
    field.vocab = Vocab(Counter(), specials=tokenizer.tokens)
    for token, count in zip(tokenizer.tokens, counts, strict=True):
        if count:
            field.vocab.freqs[token] = count
    if isinstance(splitter, Words) and splitter.capitals:
        field.turkic_capitals = splitter.capitals
        _add_python_spellings(field.vocab.stoi, splitter)
    return bytes(dill.dumps(field, protocol=4))


def _add_python_spellings(id_of: dict[str, int], words: Words) -> None:
    """Let a Field find a capitalised Turkish word, although it lower-cases as Python does."""
    to_upper = str.maketrans({TURKIC[capital]: capital for capital in words.capitals})
    for token_id, token in enumerate(words.tokens):
        capitalised = token[:1].translate(to_upper) + token[1:]
        in_capitals = token.translate(to_upper)
        id_of.setdefault(capitalised.lower(), token_id)
        id_of.setdefault(in_capitals.lower(), token_id)


class _Inert:
    """A stub for any class or function in a pickle. It records its arguments and state."""

    name: ClassVar[str] = ""  # of the class or function that it stands for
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


def is_pickle(data: bytes) -> bool:
    return data.startswith(pickle.PROTO)


def parse_field(data: bytes) -> tuple[Tokenizer, list[int]]:
    """Return a text.field's tokenizer and token counts, or raise ValueError with the reason."""
    try:
        field = _InertUnpickler(io.BytesIO(data)).load().state
        vocab = field["vocab"].state
        tokens = list(vocab["itos"])
        count_of = dict(*vocab["freqs"].arguments)  # it was pickled as Counter({token: count})
        tokenize = field["tokenize"]
        lower = bool(field["lower"])
    except Exception as error:  # a pickle can fail in any way
        raise ValueError(
            "it is cut short, or is not a torchtext Field with a vocabulary"
        ) from error
    if tokenize is None:
        raise ValueError("it only lists an imported model's tokens; name the checkpoint instead")
    if not all(isinstance(token, str) for token in tokens) or UNK not in tokens:
        raise ValueError(f"its vocabulary is not a list of tokens that includes {UNK}")

    stored_capitals = str(field.get("turkic_capitals"))
    capitals = "".join(capital for capital in TURKIC if capital in stored_capitals)
    splitter = _recognise_splitter(tokenize, tokens, lower, capitals)
    if splitter is None or field.get("preprocessing") or field.get("stop_words"):
        raise ValueError("it splits text with code of its own, which is never run")
    if splitter.tokens != tokens[: len(splitter.tokens)]:
        raise ValueError("its token list disagrees with its sentencepiece model")

    tokenizer = Tokenizer(splitter, added=tokens[len(splitter.tokens) :])
    return tokenizer, [count_of.get(token, 0) for token in tokenizer.tokens]


def _recognise_splitter(
    tokenize: Any, tokens: list[str], lower: bool, capitals: str
) -> Splitter | None:
    """Return the splitter that does what the stub of a Field's `tokenize` stands for, if any."""
    # Language tags such as <2de> end the list; they are special tokens, not words.
    listed = list(tokens)
    while is_tag(listed[-1]):
        listed.pop()

    name = getattr(tokenize, "name", None)
    arguments = getattr(tokenize, "arguments", ())
    match name, arguments:
        # torchtext's default, or `str.split` as pickle and dill write it.
        case ("_split_tokenizer", ()) | ("getattr" | "_getattr", (_, "split", *_)):
            return Words(listed, lower, capitals)
        # `list`, as pickle and dill write it.
        case ("list", ()) | ("_load_type", ("list",)) if not lower:
            return Characters(listed)
        # `SentencePieceProcessor(None, model).encode_as_pieces`, as `dump_field` writes it.
        case ("getattr", (_Inert(arguments=(None, bytes() as model)), "encode_as_pieces")):
            return Subwords(model)
    return None

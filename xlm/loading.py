"""Opening the vocabulary that `--tokenizer FILE` or `xlm vocab` names, whatever holds it.

Reading a text.field runs nothing: each name in its pickle is replaced by an inert stub.
"""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, ClassVar

from xlm.checkpoint import Checkpoint, is_hub_folder
from xlm.errors import CheckpointError
from xlm.huggingface.importing import import_model, import_tokenizer
from xlm.paths import user_path
from xlm.text.splitters import TURKIC, UNK, Characters, Splitter, Subwords, Words, is_tag
from xlm.text.tokenizer import Tokenizer

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)  # NAME or OWNER/NAME
_LOCAL_FILE = re.compile(r"^checkpoint|\.(pt|field|model|txt|json|toml)$")


def is_on_hub(name: str) -> bool:
    """Whether `name` is a Hugging Face folder or model id. A likely mistyped path is neither."""
    path = user_path(name)
    if path.exists():
        return is_hub_folder(path)
    if not _HUB_ID.fullmatch(name) or _LOCAL_FILE.search(name):
        return False
    # `runs/typo` has the form of an id, but not if there is a folder called `runs`.
    return not Path(path.parts[0]).exists()


def load_checkpoint(name: str) -> Checkpoint:
    """Open a checkpoint, a run directory's best one, or a Hugging Face folder or model id."""
    if is_on_hub(name):
        return import_model(name)
    return Checkpoint.find(name)


def load_vocabulary(name: str) -> tuple[Tokenizer, list[int]]:
    """Return the tokenizer of a model, text.field or sentencepiece file, and any token counts."""
    path = user_path(name)
    if is_on_hub(name) and (path.exists() or "/" in name):  # a bare word is likely a typo
        return import_tokenizer(name), []
    try:
        if path.is_dir() or zipfile.is_zipfile(path) or path.suffix == ".pt":
            checkpoint = Checkpoint.find(path)
            counts = checkpoint.languages.counts
            return checkpoint.tokenizer, [] if counts is None else counts.sum(0).tolist()
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(
            f"cannot read the vocabulary {name}: {error.strerror}. Name a sentencepiece model, a "
            "text.field, a checkpoint or a Hugging Face OWNER/NAME; a new one is bpe, unigram, "
            "word or char."
        ) from None
    try:
        return _parse_field(data) if data.startswith(b"\x80") else (Tokenizer(Subwords(data)), [])
    except ValueError as error:
        raise CheckpointError(f"cannot use the vocabulary {name}: {error}.") from None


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


def _parse_field(data: bytes) -> tuple[Tokenizer, list[int]]:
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

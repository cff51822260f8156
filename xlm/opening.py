"""From what a user names to a model or a vocabulary: ours on disk, or Hugging Face's."""

import re
import zipfile
from pathlib import Path

from xlm.checkpoint import Checkpoint, is_hub_folder
from xlm.errors import CheckpointError
from xlm.hub.importing import import_model, import_tokenizer
from xlm.hub.repository import Repository
from xlm.text.field import parse_field
from xlm.text.splitters import Subwords
from xlm.text.tokenizer import Tokenizer

_OUR_FILES = re.compile(r"^checkpoint|\.(pt|field|model|txt|json|toml)$")


def _is_on_hub(name: str) -> bool:
    """Whatever could be a mistyped path is not looked up."""
    path = Path(name).expanduser()
    if path.exists():
        return is_hub_folder(path)
    looks_like_one = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return bool(looks_like_one and not _OUR_FILES.search(name) and not Path(path.parts[0]).exists())


def open_checkpoint(name: str) -> Checkpoint:
    return import_model(Repository(name)) if _is_on_hub(name) else Checkpoint.find(name)


def load_vocabulary(name: str) -> tuple[Tokenizer, list[int]]:
    """The tokenizer of a model, text.field or sentencepiece model, and any token counts."""
    path = Path(name).expanduser()
    if _is_on_hub(name) and (path.exists() or "/" in name):  # a bare word is a mistyped kind
        return import_tokenizer(Repository(name)), []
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
        return parse_field(data) if data.startswith(b"\x80") else (Tokenizer(Subwords(data)), [])
    except ValueError as error:
        raise CheckpointError(f"cannot use the vocabulary {name}: {error}.") from None

"""Opening whatever a user names as a model or a vocabulary: a file, a folder or a hub id."""

import re
import zipfile
from pathlib import Path

from xlm.checkpoint import Checkpoint, is_hub_folder
from xlm.errors import CheckpointError
from xlm.huggingface.importing import import_model, import_tokenizer
from xlm.paths import user_path
from xlm.text.field import is_pickle, parse_field
from xlm.text.splitters import Subwords
from xlm.text.tokenizer import Tokenizer

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)  # NAME or OWNER/NAME
# Names like those of a run's files. If there is no such file, the hub is not asked for it.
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
    """Return the tokenizer of a model, text.field or sentencepiece file, and its token counts.

    The counts are those of the training text. They are empty where the file has none.
    """
    path = user_path(name)
    # A bare word is more likely a mistyped kind, such as `bpee`, than a model on the hub.
    if is_on_hub(name) and (path.exists() or "/" in name):
        return import_tokenizer(name), []

    try:
        if path.is_dir() or zipfile.is_zipfile(path) or path.suffix == ".pt":
            return _vocabulary_of(Checkpoint.find(path))
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(
            f"cannot read the vocabulary {name}: {error.strerror}. Name a sentencepiece model, a "
            "text.field, a checkpoint or a Hugging Face OWNER/NAME; a new one is bpe, unigram, "
            "word or char."
        ) from None

    try:
        if is_pickle(data):
            return parse_field(data)
        return Tokenizer(Subwords(data)), []
    except ValueError as error:
        raise CheckpointError(f"cannot use the vocabulary {name}: {error}.") from None


def _vocabulary_of(checkpoint: Checkpoint) -> tuple[Tokenizer, list[int]]:
    counts = checkpoint.languages.counts  # [languages, vocabulary]
    if counts is None:
        return checkpoint.tokenizer, []
    return checkpoint.tokenizer, counts.sum(0).tolist()

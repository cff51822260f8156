"""Opening the vocabulary that `--tokenizer FILE` or `xlm vocab` names, whatever holds it."""

import zipfile

from xlm import registry
from xlm.checkpoint import Checkpoint, is_on_hub
from xlm.errors import CheckpointError
from xlm.paths import user_path
from xlm.text.field import parse_field
from xlm.text.splitters import Subwords
from xlm.text.tokenizer import Tokenizer


def load_vocabulary(name: str) -> tuple[Tokenizer, list[int]]:
    """Return the tokenizer of a model, text.field or sentencepiece file, and any token counts."""
    path = user_path(name)
    if is_on_hub(name) and (path.exists() or "/" in name):  # a bare word is likely a typo
        return registry.hook("import_tokenizer")(name), []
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

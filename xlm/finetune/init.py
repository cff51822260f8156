"""--init: starting a run's vocabulary and weights from a trained model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xlm.checkpoint import Checkpoint
from xlm.classify.task import Classifier
from xlm.config import TrainOptions, flag
from xlm.config.train import TOKENIZER_KINDS, VOCABULARY_CHANGES
from xlm.data.cache import Cache
from xlm.data.dataset import encode_source
from xlm.data.formats import Source
from xlm.data.holdout import HeldOut
from xlm.data.vocabulary import balanced_sample
from xlm.errors import OptionError
from xlm.finetune.adapters import State, base_fingerprint, take_out
from xlm.finetune.vocabulary import (
    Reshaped,
    extended,
    resized,
    respelt,
    spelt_alike,
    trimmed,
    without_accents,
)
from xlm.nn.transformer import ADAPTERS, VOCABULARY_WEIGHTS
from xlm.tag.task import Tagger
from xlm.tasks.lookup import task_classes
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LEARNING_CHARACTERS = 5_000_000  # of text to learn new tokens from
_TAGGER_TOKENS_PER_WORD = 2  # Above this, a word's first token says too little of it.
_GLANCE_CHARACTERS = 100_000  # of text to see how finely its words are split
_TOKENS_AGAINST_FRAGMENTS = 300  # few enough for little text to train their embeddings

_EMBEDDING = "transformer.embedding.weight"
_SEGMENT_EMBEDDING = "transformer.segment_embedding.weight"


def check_start(init: Checkpoint, options: TrainOptions, flags: Mapping[str, Any]) -> list[str]:
    """Raise if the run cannot start from `init`. Return notes for its header."""
    _refuse_new_vocabulary(flags, init)
    notes = [f"weights and vocabulary start from {init.path}"]
    if options.layers < init.config.layers:
        if options.adapter:
            raise OptionError("an adapter needs all of its base's layers. Leave out --layers.")
        notes.append(f"only the lowest {options.layers} of its {init.config.layers} layers stay")
    if init.config.adapter_rows and any(getattr(options, name) for name in VOCABULARY_CHANGES):
        raise OptionError(
            f"an adapter of {init.path} has tokens of its own, so the vocabulary must stay."
        )
    return notes


def _refuse_new_vocabulary(flags: Mapping[str, Any], init: Checkpoint) -> None:
    saved = init.options
    differs = {
        # A file is compared by its content, once it is read.
        "tokenizer": flags.get("tokenizer") in set(TOKENIZER_KINDS) - {saved.tokenizer_name},
        "vocab_size": flags.get("vocab_size", saved.vocab_size) != saved.vocab_size,
        "min_freq": flags.get("min_freq", saved.min_freq) != saved.min_freq,
        "embed_path": "embed_path" in flags,
    }
    for name, is_different in differs.items():
        if is_different:
            raise OptionError(
                f"--init takes its vocabulary from {init.path}. Leave out {flag(name)}."
            )


# The vocabulary


@dataclass(frozen=True)
class TrainingText:
    """The text that a vocabulary is changed for. Validation text stays unseen."""

    sources: Sequence[Source]
    held_out: HeldOut
    cache: Cache
    lang_alpha: float

    def sample(self, characters: int) -> list[str]:
        return balanced_sample(self.sources, self.held_out, self.lang_alpha, characters)

    def used_ids(self, tokenizer: Tokenizer) -> set[int]:
        used: set[int] = set()
        for source in self.sources:
            encoded = encode_source(source, tokenizer, self.held_out, self.cache, payloads=False)
            for side in encoded.train.sides:
                used.update(side.counts.nonzero()[0].tolist())
        return used


def vocabulary_defaults(
    tokenizer: Tokenizer, options: TrainOptions, text: TrainingText
) -> dict[str, Any]:
    """With --trim-vocab, return what helps a tagger if words split into too many tokens."""
    tags_words = any(issubclass(task, Tagger) for task in task_classes(options.task).values())
    if not options.trim_vocab or not tags_words:
        return {}
    sample = " ".join(text.sample(_GLANCE_CHARACTERS))
    tokens = len(tokenizer.encode(sample))
    if tokens <= _TAGGER_TOKENS_PER_WORD * len(sample.split()):
        return {}
    return {"extend_vocab": _TOKENS_AGAINST_FRAGMENTS}


def reshape_vocabulary(
    tokenizer: Tokenizer,
    text: TrainingText,
    *,
    strip_accents: bool,
    extend_by: int,
    trim_to: str | None,
) -> tuple[Reshaped, list[str]]:
    """Return the changed vocabulary, and notes for the header. `trim_to` is a --trim-keep."""
    notes = []
    if strip_accents:
        tokenizer = without_accents(tokenizer)
        notes.append("--strip-accents: the model reads all text without its diacritics")
    reshaped = Reshaped.of(tokenizer)
    if extend_by:
        log.info("Learning new tokens")
        reshaped = extended(tokenizer, text.sample(_LEARNING_CHARACTERS), extend_by)
        notes.append(f"--extend-vocab added {len(reshaped.tokenizer) - len(tokenizer):,} tokens")
    if trim_to:
        untrimmed = reshaped.tokenizer
        kept = text.used_ids(untrimmed)
        if trim_to == "alphabet":
            kept = spelt_alike(untrimmed, kept)
        reshaped = trimmed(reshaped, kept)
        notes.append(f"--trim-vocab left {len(reshaped.tokenizer):,} of {len(untrimmed):,} tokens")
    return reshaped, notes


def inherited_rows(network: MultiTaskModel, init: Checkpoint) -> int:
    """Return how many of the first tokens have embeddings that `init` has trained."""
    trained_tokens = set(init.tokenizer.tokens)
    # Importing appends the special tokens that a model lacks. They are untrained until a run of
    # ours has counted its text, and only a causal task has no use for them.
    is_just_imported = init.languages.counts is None
    if is_just_imported and any(task.exports_as != "causal" for task in network.by_name.values()):
        trained_tokens = set(init.tokenizer.splitter.tokens)

    rows = network.transformer.config.vocab_size
    for token_id, token in enumerate(network.tokenizer.tokens):
        if token not in trained_tokens:
            rows = token_id
            break
    if init.config.adapter_rows:  # those tokens belong to an adapter, not to the base
        rows = min(rows, init.config.vocab_size)
    return rows


# The weights


def load_weights(network: MultiTaskModel, init: Checkpoint, reshaped: Reshaped) -> list[str]:
    """Give `network` the weights of `init`, for its own vocabulary. Return notes for the header."""
    _check_window(network, init)
    has_new_language = network.transformer.config.segments != init.config.segments
    if network.options.freezes_base and has_new_language:
        raise OptionError(
            "a new language needs an embedding, which --adapter freezes. Add --train-base, or name "
            "the data's language, as in LANG=FILE, if it is one of: "
            f"{', '.join(init.languages.names)}."
        )
    with init.unpacking():
        _check_same_blocks(network, init)
        init.check_code()
        adapters = _trained_adapters(init, network.options.task)
        network.load_weights(_starting_weights(network, init, reshaped, adapters))
    return _keep_other_adapters(network, adapters)


def _check_window(network: MultiTaskModel, init: Checkpoint) -> None:
    """Past its sliding window, a Mistral would attend otherwise here than in transformers."""
    if not init.imported or init.imported["config"].get("model_type") != "mistral":
        return
    window = init.imported["config"].get("sliding_window")
    longest, flags = max(task.longest_input() for task in network.by_name.values())
    if window and longest > window:
        raise OptionError(
            f"this model attends within a window of {window} tokens, and an input could have "
            f"{longest}. Lower {flags} by {longest - window}."
        )


def _trained_adapters(init: Checkpoint, task: str) -> dict[str, State]:
    """Return all of a checkpoint's adapters by name, each as its file would be."""
    if not init.options.adapters:
        return {}
    # A custom task is imported only if the user has named it for this run too.
    is_named = set(init.options.task.split("+")) <= set(task.split("+"))
    network = init.network(init.options.task if is_named else None)
    fingerprint = base_fingerprint(network)
    adapters = init.earlier_adapters
    for name in init.options.adapters:
        adapters[name] = take_out(network, name, fingerprint)
    return adapters


def _keep_other_adapters(network: MultiTaskModel, adapters: dict[str, State]) -> list[str]:
    """Keep the adapters that this run does not train, if the base stays as they know it."""
    options = network.options
    others = {name: state for name, state in adapters.items() if name not in options.adapters}
    if not others:
        return []
    names = ", ".join(others)
    if not options.freezes_base:
        log.warning("Training the base outdates the adapter(s) %s, which are left out.", names)
        return []
    network.earlier_adapters = others
    return [f"the adapter(s) {names} stay as they are"]


def _starting_weights(
    network: MultiTaskModel, init: Checkpoint, reshaped: Reshaped, adapters: dict[str, State]
) -> dict[str, Tensor]:
    config = network.transformer.config
    vocabulary_weights = [f"transformer.{name}" for name in VOCABULARY_WEIGHTS]
    # Heads and adapters keep their random start, unless they are replaced below.
    weights = network.weights()
    for name in list(weights):
        if name.startswith(("tasks.", f"transformer.{ADAPTERS}")):
            continue
        trained = init.state["weights"][name]
        if name in vocabulary_weights:
            rows = _rows_for_vocabulary(trained, init, network, reshaped)
            weights[name] = rows[: config.vocab_size]
            if name == _EMBEDDING and config.adapter_rows:
                weights |= _adapter_rows(rows[config.vocab_size :], network, adapters)
            elif name == _EMBEDDING:
                _merge_adapter_rows(rows, init, network, adapters)
        elif name == _SEGMENT_EMBEDDING:
            weights[name] = resized(trained, config.segments)
        else:
            weights[name] = trained

    if init.options.adapters:
        earlier_runs = [adapters[name] for name in network.options.adapters if name in adapters]
    else:
        earlier_runs = [init.state]
    for state in earlier_runs:
        weights |= _reused_weights(state, weights, network)
    return weights


def _check_same_blocks(network: MultiTaskModel, init: Checkpoint) -> None:
    """Refuse blocks with other weights than the checkpoint's, which would be lost or left out."""
    layers = range(network.transformer.config.layers)
    in_blocks = tuple(f"transformer.blocks.{layer}." for layer in layers)
    ours = {name for name in network.weights() if name.startswith(in_blocks)}
    stored = {name for name in init.state["weights"] if name.startswith(in_blocks)}
    if ours != stored:
        raise OptionError(
            f"the blocks of --init {init.path} differ from this run's: only one of the two has "
            f"{min(ours ^ stored)}. Use the code that it was trained with, and --task "
            f"{init.options.task} or a task that changes the model in the same way."
        )


def _rows_for_vocabulary(
    matrix: Tensor, init: Checkpoint, network: MultiTaskModel, reshaped: Reshaped
) -> Tensor:
    """Return a weight that has a row for each token, for the run's vocabulary."""
    tokenizer = network.tokenizer
    rows = respelt(resized(matrix, len(init.tokenizer)), reshaped.spellings, len(tokenizer))
    for task in network.by_name.values():
        for token, word in task.control_words(network.options).items():
            old_id = init.tokenizer.controls.get(token)
            if old_id is not None and old_id < len(matrix):  # it is trained already
                continue
            if word:
                rows[tokenizer.controls[token]] = rows[tokenizer.encode(f" {word}")].mean(0)
            else:
                rows[tokenizer.controls[token]] = 0
    return rows


def _rows_key(adapter: str) -> str:
    return f"transformer.{ADAPTERS}{adapter}.rows.weight"


def _trained_rows(adapter: str, adapters: dict[str, State]) -> Tensor | None:
    """Return the embeddings of the tokens that an earlier adapter of this name added, if any."""
    if adapter not in adapters:
        return None
    rows: Tensor | None = adapters[adapter]["weights"].get(_rows_key(adapter))
    return rows


def _adapter_rows(
    initial: Tensor, network: MultiTaskModel, adapters: dict[str, State]
) -> dict[str, Tensor]:
    """Give each adapter of a frozen base its own embeddings of the tokens that the base lacks."""
    weights = {}
    for adapter in network.options.adapters:
        rows = initial.clone()
        trained = _trained_rows(adapter, adapters)
        if trained is not None:
            rows[: len(trained)] = trained
        weights[_rows_key(adapter)] = rows
    return weights


def _merge_adapter_rows(
    rows: Tensor, init: Checkpoint, network: MultiTaskModel, adapters: dict[str, State]
) -> None:
    """Move an adapter's own embeddings into `rows`, now that the base is trained too."""
    start = init.config.vocab_size
    for adapter in network.options.adapters:
        trained = _trained_rows(adapter, adapters)
        if trained is not None:
            rows[start : start + len(trained)] = trained


def _reused_weights(
    state: State, initial: dict[str, Tensor], network: MultiTaskModel
) -> dict[str, Tensor]:
    """Return the adapter layers and task heads in `state` that the new run keeps training."""
    earlier_labels = tuple(state["args"].get("labels", ()))
    kept_heads = []
    for name, task in zip(network.tasks, network.by_name.values(), strict=True):
        # A head with an output for each label is of no use for other labels.
        has_new_labels = isinstance(task, Classifier | Tagger) and task.labels != earlier_labels
        if not has_new_labels:
            kept_heads.append(f"tasks.{name}.")

    reused = {}
    for name, weight in state["weights"].items():
        is_adapter_layer = ADAPTERS in name and ".layers." in name
        if name not in initial or not (is_adapter_layer or name.startswith(tuple(kept_heads))):
            continue
        if weight.shape == initial[name].shape:
            reused[name] = weight
        elif is_adapter_layer:
            raise OptionError(
                f"in {network.options.init}, it is --adapter {state['args']['adapter'][0]}. Keep "
                "that width, or use another name."
            )
        else:
            log.warning("%s has another size now, and starts anew.", name)
    return reused

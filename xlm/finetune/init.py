"""--init: initializing a run's vocabulary and weights from a trained model, and freezing."""

import dataclasses
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.config.resolve import UserOptions
from xlm.config.train import TOKENIZER_KINDS, VOCABULARY_CHANGES
from xlm.data.cache import Cache
from xlm.data.dataset import encode_source
from xlm.data.formats import Source
from xlm.data.vocabulary import balanced_sample
from xlm.errors import OptionError
from xlm.finetune.adapters import State, base_fingerprint, take_out
from xlm.finetune.editors import ACCENTS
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
from xlm.registry import task_classes
from xlm.tasks.multitask import MultiTaskModel, network_config
from xlm.text.tokenizer import Tokenizer
from xlm.training.loader import Data, find_data, held_out, prepare_data

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 5_000_000
_GLANCE_CHARACTERS, _ADDED_TOKENS = 100_000, 300
_BARE_SHARE = 0.8  # of the tokens; if fewer remain without accents, the model hardly knows those


def init_from(
    init: Checkpoint, options: TrainOptions, user: UserOptions
) -> tuple[Data, MultiTaskModel, int, list[str]]:
    """Return the data, the model, the number of leading pretrained tokens, and notes to log."""
    _refuse_new_vocabulary(user.flags, init)
    sources, notes = find_data(options), [f"weights and vocabulary start from {init.path}"]
    if options.layers < init.config.layers:
        if options.adapter:
            raise OptionError("an adapter needs all of its base's layers. Leave out --layers.")
        notes.append(f"only the lowest {options.layers} of its {init.config.layers} layers stay")
    if init.config.adapter_rows and any(getattr(options, n) for n in VOCABULARY_CHANGES):
        raise OptionError(
            f"an adapter of {init.path} has tokens of its own, so the vocabulary must stay."
        )
    options = _with_tuning_defaults(init, options, user.values)
    if options.trim_vocab:
        needed = _against_fragments(init.tokenizer, options, *sources)
        options = dataclasses.replace(
            options, **{k: needed[k] for k in needed.keys() - user.values}
        )
    reshaped = _reshape(init.tokenizer, options, *sources, notes)
    known = init.languages.names if options.lang_embed else ()  # they keep their embeddings
    data = prepare_data(options, *sources, reshaped.tokenizer, known, init.options)
    options = data.options
    config = network_config(options, len(data.tokenizer), len(data.languages.names), init.config)
    network = MultiTaskModel(
        options, config, data.tokenizer, data.languages, skip_init=True, imported=init.imported
    )
    _check_window(init, network)
    if options.freezes_base and config.segments != init.config.segments:
        raise OptionError(
            "a new language needs an embedding, which --adapter freezes. Add --train-base, or name "
            f"the data's language, as in LANG=FILE, if it is one of: {', '.join(known)}."
        )
    with init.unpacking():
        _check_same_blocks(init, network)
        network.earlier_adapters = _earlier_adapters(init, options.task)
        network.load_weights(_weights(init, network, reshaped))
    notes += _keep_other_adapters(network)
    # The special tokens that importing appends are untrained, and only causal tasks use none.
    uses_appended = any(task.exports_as != "causal" for task in network.by_name.values())
    is_fresh = init.languages.counts is None
    old = set((init.tokenizer.splitter if is_fresh and uses_appended else init.tokenizer).tokens)
    rows = next((i for i, t in enumerate(data.tokenizer.tokens) if t not in old), config.vocab_size)
    if init.config.adapter_rows:  # those tokens belong to an adapter, not to the base
        rows = min(rows, init.config.vocab_size)
    return data, network, rows, notes


def _check_window(init: Checkpoint, network: MultiTaskModel) -> None:
    """Past its sliding window, a Mistral would attend otherwise here than in transformers."""
    given = init.imported["config"] if init.imported else {}
    window = given.get("model_type") == "mistral" and given.get("sliding_window")
    longest, flags = max(task.longest_input() for task in network.by_name.values())
    if window and longest > window:
        raise OptionError(
            f"this model attends within a window of {window} tokens, and an input could have "
            f"{longest}. Lower {flags} by {longest - window}."
        )


def _check_same_blocks(init: Checkpoint, network: MultiTaskModel) -> None:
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


def _refuse_new_vocabulary(flags: Mapping[str, Any], init: Checkpoint) -> None:
    saved = init.options.to_dict() | {"tokenizer": init.options.tokenizer_name}
    for name in ("tokenizer", "vocab_size", "min_freq", "embed_path"):
        is_file = name == "tokenizer" and flags.get(name) not in TOKENIZER_KINDS
        if name in flags and not is_file and (flags[name] != saved[name] or name == "embed_path"):
            raise OptionError(
                f"--init takes its vocabulary from {init.path}. "
                f"Leave out --{name.replace('_', '-')}."
            )


def _keep_other_adapters(network: MultiTaskModel) -> list[str]:
    """Keep the checkpoint's other adapters only if the base is frozen. Return notes to log."""
    options, earlier = network.options, network.earlier_adapters
    others = {name: state for name, state in earlier.items() if name not in options.adapters}
    network.earlier_adapters, names = others if options.freezes_base else {}, ", ".join(others)
    if others and not network.earlier_adapters:
        log.warning("Training the base outdates the adapter(s) %s, which are left out.", names)
    return [f"the adapter(s) {names} stay as they are"] if network.earlier_adapters else []


def _earlier_adapters(init: Checkpoint, task: str) -> dict[str, State]:
    if not init.options.adapters:
        return {}
    is_named = {*init.options.task.split("+")} <= {*task.split("+")}  # allows importing it
    network = init.network(init.options.task if is_named else None)
    fingerprint = base_fingerprint(network)
    return init.earlier_adapters | {
        name: take_out(network, name, fingerprint) for name in init.options.adapters
    }


def _weights(init: Checkpoint, network: MultiTaskModel, reshaped: Reshaped) -> dict[str, Tensor]:
    options, config, initial = network.options, network.transformer.config, network.weights()
    own = ("tasks.", f"transformer.{ADAPTERS}")
    base = {name: init.state["weights"][name] for name in initial if not name.startswith(own)}
    continued = list(filter(None, map(network.earlier_adapters.get, options.adapters)))
    for name in base.keys() & {f"transformer.{name}" for name in VOCABULARY_WEIGHTS}:
        rows = _embedding_matrix(base[name], init, network, reshaped)
        base[name] = rows[: config.vocab_size]
        for adapter in options.adapters if name == "transformer.embedding.weight" else ():
            key, start = f"transformer.{ADAPTERS}{adapter}.rows.weight", init.config.vocab_size
            trained = (
                network.earlier_adapters.get(adapter, {}).get("weights", {}).get(key, rows[:0])
            )
            own_rows = rows.clone() if config.adapter_rows else rows  # without, they are the base's
            own_rows[start : start + len(trained)] = trained
            initial |= {key: own_rows[start:]} if config.adapter_rows else {}
    if (name := "transformer.segment_embedding.weight") in base:
        base[name] = resized(base[name], config.segments)
    for state in continued if init.options.adapters else [init.state]:
        initial |= _reused_weights(state, initial, network)
    return initial | base


def _embedding_matrix(
    matrix: Tensor, init: Checkpoint, network: MultiTaskModel, reshaped: Reshaped
) -> Tensor:
    tokenizer, known = network.tokenizer, init.tokenizer.controls
    rows = respelt(resized(matrix, len(init.tokenizer)), reshaped.spellings, len(tokenizer))
    for task in network.by_name.values():
        for token, word in task.control_words(network.options).items():
            if known.get(token, len(matrix)) >= len(matrix):
                vector = rows[tokenizer.encode(f" {word}")].mean(0) if word else 0
                rows[tokenizer.controls[token]] = vector
    return rows


def _reused_weights(
    state: State, initial: dict[str, Tensor], network: MultiTaskModel
) -> dict[str, Tensor]:
    """Return the adapter layers and task heads in `state` that the new run keeps training."""
    options, earlier = network.options, state["args"]
    tasks = zip(network.tasks, network.by_name.values(), strict=True)
    kept_heads = tuple(f"tasks.{name}." for name, task in tasks if task.keeps_weights(earlier))
    parts = {
        name: weight
        for name, weight in state["weights"].items()
        if name in initial
        and (name.startswith(kept_heads) or (ADAPTERS in name and ".layers." in name))
    }
    if any(
        ADAPTERS in name and weight.shape != initial[name].shape for name, weight in parts.items()
    ):
        raise OptionError(
            f"in {options.init}, it is --adapter {state['args']['adapter'][0]}. Keep that width, "
            "or use another name."
        )
    for name in [name for name, weight in parts.items() if weight.shape != initial[name].shape]:
        log.warning("%s has another size now, and starts anew.", name)
        del parts[name]
    return parts


def _with_tuning_defaults(
    init: Checkpoint, options: TrainOptions, given: Mapping[str, Any]
) -> TrainOptions:
    task, *others = task_classes(options.task).values()
    if others or init.imported or options.adapter or options.optimizer != "muon":
        return options
    defaults = {name: value for name, value in task.tuning_defaults.items() if name not in given}
    if init.tokenizer.splitter.kind != "sentencepiece":
        defaults.pop("subword_dropout", None)
    return dataclasses.replace(options, **defaults)


def _against_fragments(
    tokenizer: Tokenizer, options: TrainOptions, train: Sequence[Source], valid: Sequence[Source]
) -> dict[str, Any]:
    """Return the options that help if words fall into more tokens than a task learns well from."""
    if not (most := max(task.max_fertility for task in task_classes(options.task).values())):
        return {}
    held = held_out(train, valid, Cache(options.cache_dir))
    text = " ".join(balanced_sample(train, held, options.lang_alpha, _GLANCE_CHARACTERS))
    if (count := len(tokenizer.encode(text))) <= most * len(text.split()):
        return {}
    bare = tokenizer.encode(re.sub(ACCENTS, "", unicodedata.normalize("NFD", text)))
    strips = tokenizer.splitter.kind == "huggingface" and len(bare) < _BARE_SHARE * count
    return {"strip_accents": strips, "extend_vocab": _ADDED_TOKENS}


def _reshape(
    tokenizer: Tokenizer,
    options: TrainOptions,
    train: Sequence[Source],
    valid: Sequence[Source],
    notes: list[str],
) -> Reshaped:
    """Extend or trim the vocabulary on the training text alone, so validation stays unseen."""
    if options.strip_accents:
        tokenizer = without_accents(tokenizer)
        notes.append("--strip-accents: the model reads all text without its diacritics")
    reshaped, cache = Reshaped.of(tokenizer), Cache(options.cache_dir)
    if options.extend_vocab:
        log.info("Learning new tokens")
        held = held_out(train, valid, cache)
        sample = balanced_sample(train, held, options.lang_alpha, _SAMPLE_CHARACTERS)
        reshaped = extended(tokenizer, sample, options.extend_vocab)
        notes.append(f"--extend-vocab added {len(reshaped.tokenizer) - len(tokenizer):,} tokens")
    if options.trim_vocab:
        held, before = held_out(train, valid, cache), reshaped.tokenizer
        encoded = (encode_source(source, before, held, cache, payloads=False) for source in train)
        sides = (side for each in encoded for side in each.train.sides)
        used = {i for side in sides for i in side.counts.nonzero()[0].tolist()}
        if options.trim_keep == "alphabet":
            used = spelt_alike(before, used)
        reshaped = trimmed(reshaped, used)
        notes.append(f"--trim-vocab left {len(reshaped.tokenizer):,} of {len(before):,} tokens")
    return reshaped


def freeze(network: MultiTaskModel, inherited_rows: int) -> tuple[str, list[str]]:
    """Freeze weights. Return a note, and the names of weights frozen only in `inherited_rows`.

    The embedding rows after those belong to new tokens, which must still be trained.
    """
    options, transformer = network.options, network.transformer
    if options.freezes_base:
        transformer.requires_grad_(False).adapters.requires_grad_(True)
        trained = sum(p.numel() for p in network.parameters() if p.requires_grad)
        share = trained / sum(p.numel() for p in network.parameters())
        return f"the base is frozen: {trained:,} parameters learn ({share:.1%})", []
    transformer.blocks[: options.frozen_layers].requires_grad_(False)
    parts = [f"the lowest {options.frozen_layers} layer(s)"] if options.frozen_layers else []

    if "embeddings" in options.freeze:
        new = transformer.config.vocab_size - inherited_rows
        parts.insert(0, "the embeddings" + (f" of all but {new:,} new tokens" if new else ""))
        for name, weight in transformer.named_parameters():
            if (name in VOCABULARY_WEIGHTS and not new) or _is_in_embeddings(name, network):
                weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise OptionError("--freeze leaves nothing to train. Freeze fewer layers.")
    named = transformer.named_parameters() if "embeddings" in options.freeze else ()
    partly = [f"transformer.{n}" for n, w in named if n in VOCABULARY_WEIGHTS and w.requires_grad]
    return f"frozen: {' and '.join(parts) or 'nothing'}", partly


def _is_in_embeddings(name: str, network: MultiTaskModel) -> bool:
    """Whether `--freeze embeddings` covers this weight. Not language embeddings: one may be new."""
    return {
        "position_embedding": True,
        "embedding_norm": True,
        "segment_embedding": not network.options.lang_embed,
        "norm": network.transformer.config.switches.post_norm,
    }.get(name.partition(".")[0], False)

"""--init: a new run's vocabulary and weights, from those of a trained model."""

import logging
from collections.abc import Sequence

from torch import Tensor

from xlm.adapters import State, base_fingerprint, take_out
from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.config.templates import templates_of
from xlm.data.cache import Cache
from xlm.data.encoded import encode_source
from xlm.data.sources import Source
from xlm.data.vocabulary import balanced_sample
from xlm.errors import OptionError
from xlm.nn.rows import resized, respelt
from xlm.nn.transformer import ADAPTERS, VOCABULARY_WEIGHTS
from xlm.tasks.network import Network, network_config
from xlm.text.reshaping import Reshaped, extended, trimmed
from xlm.text.tokenizer import Tokenizer
from xlm.training.data import Data, find_data, held_out, prepare_data

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 5_000_000


def inherit(init: Checkpoint, options: TrainOptions) -> tuple[Data, Network, int, list[str]]:
    """The data, the model, how many of its first tokens are old ones, and what the header says."""
    sources, notes = find_data(options), [f"weights and vocabulary start from {init.path}"]
    if init.config.adapter_rows and (options.extend_vocab or options.trim_vocab):
        raise OptionError(
            f"an adapter of {init.path} has tokens of its own, so the vocabulary must stay."
        )
    reshaped = _reshape(init.tokenizer, options, *sources, notes)
    known = init.languages.names if options.lang_embed else ()  # they keep their embeddings
    data = prepare_data(options, *sources, reshaped.tokenizer, known, init.options)
    options = data.options
    config = network_config(options, len(data.tokenizer), len(data.languages.names), init.config)
    network = Network(
        options, config, data.tokenizer, data.languages, blank=True, imported=init.imported
    )
    if options.freezes_base and config.segments != init.config.segments:
        raise OptionError(
            "a new language needs an embedding, which --adapter freezes. Add --train-base, or name "
            f"the data's language, as in LANG=FILE, if it is one of: {', '.join(known)}."
        )
    with init.unpacking():
        network.kept = _earlier_adapters(init, options.task)
        network.load_weights(_weights(init, network, reshaped))
    notes += _keep_other_adapters(network)
    # The tokens that importing appends are untrained, and all tasks but the causal one use some.
    uses_appended = any(task.exports_as != "causal" for task in network.by_name.values())
    is_fresh = init.languages.counts is None
    old = set((init.tokenizer.splitter if is_fresh and uses_appended else init.tokenizer).tokens)
    rows = next((i for i, t in enumerate(data.tokenizer.tokens) if t not in old), config.vocab_size)
    if init.config.adapter_rows:  # those tokens were never the base's
        rows = min(rows, init.config.vocab_size)
    return data, network, rows, notes


def _keep_other_adapters(network: Network) -> list[str]:
    """They fit only as long as the base stays. Return what the header says."""
    options = network.options
    others = {name: kept for name, kept in network.kept.items() if name not in options.adapters}
    network.kept, names = others if options.freezes_base else {}, ", ".join(others)
    if others and not network.kept:
        log.warning("Training the base outdates the adapter(s) %s, which are left out.", names)
    return [f"the adapter(s) {names} stay as they are"] if network.kept else []


def _earlier_adapters(init: Checkpoint, task: str) -> dict[str, State]:
    if not init.options.adapters:
        return {}
    is_named = {*init.options.task.split("+")} <= {*task.split("+")}  # so it may be imported
    network = init.network(init.options.task if is_named else None)
    fingerprint = base_fingerprint(network)
    return init.kept | {
        name: take_out(network, name, fingerprint) for name in init.options.adapters
    }


def _weights(init: Checkpoint, network: Network, reshaped: Reshaped) -> dict[str, Tensor]:
    options, config, first = network.options, network.transformer.config, network.weights()
    own = ("tasks.", f"transformer.{ADAPTERS}")
    base = {name: init.state["weights"][name] for name in first if not name.startswith(own)}
    continued = [network.kept[name] for name in options.adapters if name in network.kept]
    for name in base.keys() & {f"transformer.{name}" for name in VOCABULARY_WEIGHTS}:
        rows = _vocabulary_rows(base[name], init, network, reshaped)
        base[name] = rows[: config.vocab_size]
        for adapter in options.adapters if name == "transformer.embedding.weight" else ():
            key, start = f"transformer.{ADAPTERS}{adapter}.rows.weight", init.config.vocab_size
            trained = network.kept.get(adapter, {}).get("weights", {}).get(key, rows[:0])
            own_rows = rows.clone() if config.adapter_rows else rows  # or else they are the base's
            own_rows[start : start + len(trained)] = trained
            first |= {key: own_rows[start:]} if config.adapter_rows else {}
    if (name := "transformer.segment_embedding.weight") in base:
        base[name] = resized(base[name], config.segments)
    for state in continued if init.options.adapters else [init.state]:
        first |= _trained_parts(state, first, network)
    return first | base


def _vocabulary_rows(
    table: Tensor, init: Checkpoint, network: Network, reshaped: Reshaped
) -> Tensor:
    tokenizer, known = network.tokenizer, init.tokenizer.controls
    rows = respelt(resized(table, len(init.tokenizer)), reshaped.spellings, len(tokenizer))
    for task in network.by_name.values():
        for token, word in task.control_words(network.options).items():
            if known.get(token, len(table)) >= len(table):
                spelt = rows[tokenizer.encode(f" {word}")].mean(0) if word else 0
                rows[tokenizer.controls[token]] = spelt
    return rows


def _trained_parts(state: State, first: dict[str, Tensor], network: Network) -> dict[str, Tensor]:
    """Of an earlier adapter's layers and tasks, those that go on. New labels need a new head."""
    options = network.options
    same_labels = tuple(state["args"].get("labels", ())) == options.labels
    going_on = tuple(
        f"tasks.{name}."
        for name, task in network.tasks.items()
        if same_labels or not task.reads_labels
    )
    parts = {
        name: weight
        for name, weight in state["weights"].items()
        if name in first
        and (name.startswith(going_on) or (ADAPTERS in name and ".layers." in name))
    }
    if any(
        ADAPTERS in name and weight.shape != first[name].shape for name, weight in parts.items()
    ):
        raise OptionError(
            f"in {options.init}, it is --adapter {state['args']['adapter'][0]}. Keep that width, "
            "or use another name."
        )
    for name in [name for name, weight in parts.items() if weight.shape != first[name].shape]:
        log.warning("%s has another size now, and starts anew.", name)
        del parts[name]
    return parts


def _reshape(
    tokenizer: Tokenizer,
    options: TrainOptions,
    train: Sequence[Source],
    valid: Sequence[Source],
    notes: list[str],
) -> Reshaped:
    """By the training text alone, so that validation shows what other text will meet."""
    reshaped, cache = Reshaped.of(tokenizer), Cache(options.cache_dir)
    if options.extend_vocab:
        log.info("Learning new tokens")
        held = held_out(train, valid, cache)
        sample = balanced_sample(train, held, options.lang_alpha, _SAMPLE_CHARACTERS)
        reshaped = extended(tokenizer, sample, options.extend_vocab)
        notes.append(f"--extend-vocab added {len(reshaped.tokenizer) - len(tokenizer):,} tokens")
    if options.trim_vocab:
        held, before = held_out(train, valid, cache), reshaped.tokenizer
        marked = before.with_controls(c for t in templates_of(options).values() for c in t.controls)
        encoded = [encode_source(source, marked, held, cache) for source in train]
        used = {i for e in encoded for side in e.sides for i in side.counts.nonzero()[0].tolist()}
        reshaped = trimmed(reshaped, used)
        notes.append(f"--trim-vocab left {len(reshaped.tokenizer):,} of {len(before):,} tokens")
    return reshaped

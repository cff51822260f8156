"""Exporting a folder that transformers loads, with the same token ids and logits as in xlm.

A model's `kind` is the sort of class that it becomes: causal, masked, classifier or tagger.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from xlm.atomic import replacing_together, writing_to
from xlm.errors import CheckpointError, OptionError, StorageError, require
from xlm.huggingface.card import limits_of, model_card
from xlm.huggingface.convert import Unsupported, to_hf_weights, write_config
from xlm.huggingface.families import FAMILIES, LABELLING_TASKS, Family
from xlm.huggingface.task_notes import (
    export_length,
    export_obstacle,
    export_opening,
    refuse_mixture,
    written_controls,
)
from xlm.huggingface.tokenizer_json import Template, tokenizer_json
from xlm.nn.stock import find_change
from xlm.nn.transformer import LANGUAGE_HEAD, VOCABULARY_WEIGHTS
from xlm.privacy import Readers
from xlm.tasks.base import Task
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.splitters import SPECIALS

log = logging.getLogger(__name__)

# Files of an earlier model in the folder, which transformers would read beside the new ones.
_OUTDATED_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Keys of an imported config.json that may be untrue of the export.
_OUTDATED_KEYS = (
    "_name_or_path",
    "name_or_path",
    "auto_map",
    "torch_dtype",
    "transformers_version",
    "tokenizer_class",
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
)
# In JSON, a string that is a path on somebody's machine: "/home/…", "~/…", "../…" or "C:\\…".
_QUOTED_PATH = re.compile(r'"(~|\.\.?|[A-Za-z]:)?(/|\\\\)[^"]')


@dataclass(frozen=True)
class _Plan:
    """What a model is exported as. Every file follows from this."""

    network: MultiTaskModel
    kind: str
    tasks: list[Task]  # the network's tasks of this kind
    model_type: str
    vocab_size: int

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def model_class(self) -> str:
        return self.family.classes[self.kind]

    @property
    def context(self) -> int:
        return max(task.context for task in self.tasks)

    def special_ids(self) -> dict[str, int]:
        """Return the exported special tokens' ids by transformers' names: eos, pad, and so on."""
        controls = self.network.tokenizer.controls
        ids = {}
        for name in SPECIALS:
            if controls[name] < self.vocab_size:
                ids[name.strip("<>")] = controls[name]
        return ids


def export(
    network: MultiTaskModel,
    scores: Mapping[str, float],
    folder: Path,
    kind: str | None,
    overwrite: bool,
    readers: Readers,
    ngrams: bool = True,
) -> None:
    """Write the model's files and its card, which lists `scores`. `kind` may be left to infer."""
    safetensors = require("safetensors.torch", "exporting")
    _check_model(network)
    kind = _choose_kind(network, kind)
    if ngrams and kind in ("classifier", "tagger"):
        refuse_mixture(network)
    _check_folder(folder, overwrite)
    try:
        plan = _make_plan(network, kind)
        config = _model_config(plan)
        tokenizer = tokenizer_json(network.tokenizer, plan.vocab_size, _templates(plan))
    except Unsupported as reason:
        raise CheckpointError(
            f"this model cannot be exported exactly as {kind}: {reason}. Use it with xlm.load."
        ) from None

    limits = limits_of(network, plan.model_type, kind)
    card = model_card(network, scores, kind, plan.model_class, limits)
    with replacing_together(folder, readers, overwrite=overwrite) as files:
        for name in _OUTDATED_FILES:
            files.remove(name)
        files.open("config.json").write(_json(config))
        files.open("tokenizer.json").write(tokenizer.encode())
        files.open("tokenizer_config.json").write(_json(_tokenizer_config(plan)))
        files.open("README.md").write(card.encode())
        if kind == "causal":
            files.open("generation_config.json").write(_json(_generation_config(plan)))
        weights_file = files.open("model.safetensors")
        weights_file.write(safetensors.save(_weights(plan), metadata={"format": "pt"}))

    log.info("Wrote %s, for transformers' %s.", folder, plan.model_class)
    for limit in limits:
        log.warning("%s", limit)


# What to export it as


def _check_model(network: MultiTaskModel) -> None:
    if network.options.adapter:
        raise OptionError(
            "transformers has no place for this model's adapter. Export that alone, --as adapter."
        )
    for task in network.by_name.values():
        change = find_change(task.transformer)
        if change:
            raise CheckpointError(
                f"this model has been changed: {change}. transformers would run the stock "
                "architecture with its weights, so it cannot be exported. Use it with xlm.load."
            )


def _choose_kind(network: MultiTaskModel, asked: str | None) -> str:
    kinds = sorted({task.exports_as for task in network.by_name.values() if task.exports_as})
    trained_with = f"this model was trained with --task {network.options.task}"
    if not kinds:
        raise CheckpointError(f"{trained_with}, which no class of transformers does.")
    if asked is None and len(kinds) == 1:
        return kinds[0]
    if asked is not None and asked in kinds:
        return asked

    flags = " or ".join(f"--as {kind}" for kind in kinds)
    message = f"{trained_with}, so it exports {flags}."
    if asked is None:
        message += " Choose one."
    raise OptionError(message)


def _make_plan(network: MultiTaskModel, kind: str) -> _Plan:
    tasks = [task for task in network.by_name.values() if task.exports_as == kind]
    for task in tasks:
        obstacle = export_obstacle(task)
        if obstacle:
            raise Unsupported(obstacle)
    return _Plan(
        network=network,
        kind=kind,
        tasks=tasks,
        model_type=_choose_model_type(network, kind),
        vocab_size=_exported_vocab_size(network),
    )


def _choose_model_type(network: MultiTaskModel, kind: str) -> str:
    """Return the model_type: an imported model's own, if that has a class of this kind."""
    config = network.transformer.config
    if network.options.lang_embed and config.architecture != "xlm":
        raise Unsupported("it has language embeddings, and only --architecture xlm exports those")

    original = config.architecture
    if network.imported:
        original = network.imported["config"]["model_type"]
    candidates = [original]
    has_qwen_switches = config.projection_bias or config.qk_norm or config.head_width
    if config.architecture == "llama" and not has_qwen_switches:
        candidates += ["llama", "eurobert"]  # Between them, they have a class of every kind.
    for model_type in candidates:
        if kind in FAMILIES[model_type].classes:
            return model_type
    if has_qwen_switches and not network.imported:
        raise Unsupported("its attention has been changed from llama's")
    raise Unsupported(f"transformers has no {kind} class for {original}")


def _exported_vocab_size(network: MultiTaskModel) -> int:
    """Return the vocabulary's size, less the tokens that importing added and nothing has used."""
    tokenizer = network.tokenizer
    is_only_causal = all(task.exports_as == "causal" for task in network.by_name.values())
    unused_by_causal = set(SPECIALS) - {"<eos>"}
    if network.imported and is_only_causal and unused_by_causal.issuperset(tokenizer.added):
        return len(tokenizer.splitter.tokens)
    return len(tokenizer)


# The model's files


def _model_config(plan: _Plan) -> dict[str, Any]:
    network = plan.network
    config = _inherited_config(plan)
    config |= write_config(network.transformer.config, plan.model_type, plan.kind, plan.context)
    config["vocab_size"] = plan.vocab_size
    config |= _token_id_keys(plan)
    if plan.kind in LABELLING_TASKS:
        labels = network.options.labels
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: i for i, label in enumerate(labels)}
    if network.options.lang_embed:
        config["lang2id"] = {name: i for i, name in enumerate(network.languages.names)}

    first_position = network.transformer.config.first_position
    if first_position and first_position != config["pad_token_id"] + 1:
        raise Unsupported("RoBERTa counts positions from the id of its padding, which has moved")
    return config


def _inherited_config(plan: _Plan) -> dict[str, Any]:
    """Return what still holds of an imported model's config.json, such as its dropout rates."""
    imported = plan.network.imported
    if not imported or imported["config"].get("model_type") != plan.model_type:
        return {}
    config = {}
    for key, value in imported["config"].items():
        has_path = _QUOTED_PATH.search(json.dumps(value))
        if key not in _OUTDATED_KEYS and not has_path:
            config[key] = value
    return config


def _token_id_keys(plan: _Plan) -> dict[str, int | None]:
    """Return the keys of config.json that hold the ids of special tokens."""
    ids = plan.special_ids()
    keys = {f"{name}_token_id": ids.get(name) for name in ("bos", "eos", "pad")}
    if plan.model_type == "modernbert":
        keys["cls_token_id"] = ids["bos"]
        keys["sep_token_id"] = ids["sep"]
    if plan.model_type in ("eurobert", "xlm"):
        keys["mask_token_id"] = ids["mask"]
    if plan.model_type == "xlm":
        for name in ("bos", "eos", "pad", "unk", "mask"):
            keys[f"{name}_index"] = ids[name]
    return keys


def _generation_config(plan: _Plan) -> dict[str, Any]:
    network = plan.network
    tokenizer = network.tokenizer
    ids = plan.special_ids()
    config: dict[str, Any] = {f"{name}_token_id": ids.get(name) for name in ("bos", "eos", "pad")}

    if network.imported:
        # A chat model has further tokens that end its turn. Trimming may have dropped some.
        stop_ids = []
        for token in network.imported["stops"]:
            if token in tokenizer.tokens:
                stop_ids.append(tokenizer.tokens.index(token))
        stop_ids = list(dict.fromkeys([*stop_ids, tokenizer.eos_id]))
        if len(stop_ids) > 1:
            config["eos_token_id"] = stop_ids
        return config

    # xlm's decoding bans the special tokens that no task generates, so transformers' must too.
    banned_ids = set(tokenizer.controls.values()) - {tokenizer.eos_id}
    for task in network.by_name.values():
        banned_ids -= set(written_controls(task))
    config["suppress_tokens"] = sorted(banned_ids)
    return config


def _weights(plan: _Plan) -> dict[str, Tensor]:
    task = plan.tasks[0]
    weights = {name: weight.cpu() for name, weight in task.transformer.state_dict().items()}
    for name in VOCABULARY_WEIGHTS:
        if name in weights:
            weights[name] = weights[name][: plan.vocab_size]
    if plan.model_type == "xlm" and "segment_embedding.weight" in weights:
        _make_first_language_the_default(weights)
    if plan.kind not in LABELLING_TASKS:
        return to_hf_weights(weights, plan.family)

    # The head for labels takes the place of the language-model head.
    dropped = set(LANGUAGE_HEAD)
    if plan.model_type == "modernbert":
        dropped.remove("before_head.")  # All of its heads begin with this dense layer.
    body = {name: weight for name, weight in weights.items() if not name.startswith(tuple(dropped))}
    hf_weights = to_hf_weights(body, plan.family)
    task_weights = task.state_dict()
    for name, hf_name in plan.family.label_head_names(plan.kind).items():
        hf_weights[hf_name] = task_weights[name].cpu()
    return hf_weights


def _make_first_language_the_default(weights: dict[str, Tensor]) -> None:
    """Move the first language's embedding into the positions', which leaves every sum unchanged.

    transformers' XLM adds no language embedding unless its caller passes `langs`.
    """
    languages = weights.pop("segment_embedding.weight")  # [languages, dim]
    weights["position_embedding.weight"] = weights["position_embedding.weight"] + languages[0]
    if len(languages) > 1:  # With one language, transformers has no such table.
        weights["segment_embedding.weight"] = languages - languages[0]


# The tokenizer's files


def _templates(plan: _Plan) -> tuple[Template, Template] | None:
    """Return the special tokens around a text and around a pair; None keeps an imported model's."""
    # A task of single texts, if there is one, knows best how a single text is framed.
    single_text_tasks = [task for task in plan.tasks if not task.data.parallel]
    task = single_text_tasks[0] if single_text_tasks else plan.tasks[0]
    if plan.kind == "causal":
        return _causal_templates(task)

    reads_pairs = len(single_text_tasks) < len(plan.tasks)
    layout = task.layout
    if layout.is_imported:
        # Tasks add tokens only to a frame that is open at an end, and masked ones only for pairs.
        is_closed = layout.frame.opening and layout.frame.closing
        if is_closed or (plan.kind == "masked" and not reads_pairs):
            return None

    before, after = layout.around_sentence()
    single: Template = [*before, "A", *after]
    if reads_pairs:
        return single, [*layout.frame.opening, "A", *layout.between, "B", task.tokenizer.eos_id]
    between = layout.between if plan.kind == "classifier" else after
    return single, [*before, "A", *between, "B", *after]


def _causal_templates(task: Task) -> tuple[Template, Template] | None:
    opening = export_opening(task)
    frame = task.layout.frame
    # A prompt is to be continued, so no token may close it.
    if task.layout.is_imported and opening == list(frame.opening) and not frame.closing:
        return None
    return [*opening, "A"], [*opening, "A", *opening, "B"]


def _tokenizer_config(plan: _Plan) -> dict[str, Any]:
    input_names = ["input_ids", "attention_mask"]
    if plan.model_type == "bert":
        input_names = ["input_ids", "token_type_ids", "attention_mask"]
    config: dict[str, Any] = {
        # The classes named after models rebuild parts of tokenizer.json; this one takes it whole.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max(export_length(task) for task in plan.tasks),
        "model_input_names": input_names,
        "clean_up_tokenization_spaces": False,
    }

    tokens = plan.network.tokenizer.tokens
    for name, token_id in plan.special_ids().items():
        config[f"{name}_token"] = tokens[token_id]
    if plan.family.architecture in ("bert", "distilbert", "modernbert"):
        config["cls_token"] = config["bos_token"]

    imported = plan.network.imported
    if imported:
        # If xlm's own padding is not exported, the model pads as it did before the import.
        if "pad_token" not in config and imported["pad_token"] in tokens:
            config["pad_token"] = imported["pad_token"]
        if imported["chat_template"]:
            config["chat_template"] = imported["chat_template"]
    return config


# Writing


def _check_folder(folder: Path, overwrite: bool) -> None:
    with writing_to(folder):
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file. Name a folder.")
        # Hidden files do not count, so a new clone of an empty repository will do.
        if not overwrite and any(not path.name.startswith(".") for path in folder.glob("*")):
            raise StorageError(
                f"{folder} is not empty. Name a new folder, or add --overwrite to replace the "
                "model's files and its README.md."
            )


def _json(values: Mapping[str, Any]) -> bytes:
    text = json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False)
    return f"{text}\n".encode()

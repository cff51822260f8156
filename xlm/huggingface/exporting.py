"""Exporting a folder that transformers loads, with the same token ids and logits as in xlm."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from xlm.atomic import writing_to
from xlm.errors import CheckpointError, OptionError, StorageError, require
from xlm.huggingface.card import limits_of, model_card
from xlm.huggingface.convert import Unsupported, to_hf_weights, write_config
from xlm.huggingface.families import FAMILIES, LABELLING_TASKS
from xlm.huggingface.task_notes import export_obstacle, export_opening, written_controls
from xlm.huggingface.tokenizer_json import Template, tokenizer_json
from xlm.nn.stock import find_change
from xlm.nn.transformer import LANGUAGE_HEAD, VOCABULARY_WEIGHTS
from xlm.tasks.base import Task
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.splitters import SPECIALS

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
# Files of an earlier model in the folder, which transformers would read beside the new ones.
_OUTDATED = (
    "generation_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip
# Keys of an imported config.json that no longer hold.
_DROPPED_KEYS = (
    "auto_map", "torch_dtype", "transformers_version", "tokenizer_class", "id2label", "label2id",
    "num_labels", "problem_type",
)  # fmt: skip


def export(
    network: MultiTaskModel,
    scores: Mapping[str, float],
    folder: Path,
    task_kind: str | None,
    overwrite: bool,
) -> None:
    safetensors = require("safetensors.torch", "exporting")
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
    task_kind = _choose_task_kind(network, task_kind)
    _check_folder(folder, overwrite)
    tasks = [task for task in network.by_name.values() if task.exports_as == task_kind]
    size = _exported_tokens(network)
    try:
        if obstacle := next(filter(None, (export_obstacle(task) for task in tasks)), None):
            raise Unsupported(obstacle)
        model_type = _choose_model_type(network, task_kind)
        config = _config(network, tasks, model_type, task_kind, size)
        vocabulary = tokenizer_json(network.tokenizer, size, _templates(tasks, task_kind))
    except Unsupported as reason:
        raise CheckpointError(
            f"this model cannot be exported exactly as {task_kind}: {reason}. Use it with xlm.load."
        ) from None
    limits = limits_of(network, model_type, task_kind)
    files = {
        "config.json": _json(config),
        "tokenizer.json": vocabulary,
        "tokenizer_config.json": _json(_tokenizer_config(network, tasks, model_type, size)),
        "README.md": model_card(network, scores, task_kind, config["architectures"][0], limits),
    }
    if task_kind == "causal":
        files["generation_config.json"] = _json(_generation_config(network, config, size))

    with writing_to(folder):
        # Write everything before replacing anything. A fixed name keeps leftovers from piling up.
        (scratch := folder / ".exporting").mkdir(parents=True, exist_ok=True)
        try:
            for name, text in files.items():
                Path(scratch, name).write_bytes(text.encode())
            weights = _weights(tasks[0], model_type, size)
            Path(scratch, _WEIGHTS).write_bytes(safetensors.save(weights, {"format": "pt"}))
            for name in _OUTDATED:
                (folder / name).unlink(missing_ok=True)
            for name in (_WEIGHTS, *files):
                Path(scratch, name).replace(folder / name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    log.info("Wrote %s, for transformers' %s.", folder, config["architectures"][0])
    for limit in limits:
        log.warning("%s", limit)


def _choose_task_kind(network: MultiTaskModel, asked: str | None) -> str:
    task_kinds = sorted({task.exports_as for task in network.by_name.values() if task.exports_as})
    trained = f"this model was trained with --task {network.options.task}"
    if not task_kinds:
        raise CheckpointError(f"{trained}, which no class of transformers does.")
    if asked is None and len(task_kinds) == 1:
        return task_kinds[0]
    if asked not in task_kinds:
        ways = " or ".join(f"--as {task_kind}" for task_kind in task_kinds)
        raise OptionError(f"{trained}, so it exports {ways}.{' Choose one.' * (asked is None)}")
    return str(asked)


def _check_folder(folder: Path, overwrite: bool) -> None:
    with writing_to(folder):
        if folder.exists() and not folder.is_dir():
            raise StorageError(f"{folder} is a file. Name a folder.")
        if not overwrite and any(not p.name.startswith(".") for p in folder.glob("*")):
            raise StorageError(
                f"{folder} is not empty. Name a new folder, or add --overwrite to replace the "
                "model's files and its README.md."
            )


def _choose_model_type(network: MultiTaskModel, task_kind: str) -> str:
    """Return the model_type: an imported model's own, if that has a class for the task."""
    config = network.transformer.config
    if network.options.lang_embed and config.architecture != "xlm":
        raise Unsupported("it has language embeddings, and only --architecture xlm exports those")
    own = network.imported["config"]["model_type"] if network.imported else config.architecture
    model_types = [own, "llama", "eurobert"] if config.architecture == "llama" else [own]
    is_llama = not (config.projection_bias or config.qk_norm or config.head_width)
    for model_type in model_types if is_llama else model_types[:1]:
        if task_kind in FAMILIES[model_type].classes:
            return str(model_type)
    raise Unsupported(f"transformers has no {task_kind} class for {own}")


def _exported_tokens(network: MultiTaskModel) -> int:
    """Return the vocabulary size, less an imported causal model's unused special tokens."""
    tokenizer = network.tokenizer
    only_causal = all(task.exports_as == "causal" for task in network.by_name.values())
    appended = {*tokenizer.added} <= {*SPECIALS} - {"<eos>"}
    return len(
        tokenizer.splitter.tokens if network.imported and only_causal and appended else tokenizer
    )


def _special_ids(network: MultiTaskModel, size: int) -> dict[str, int]:
    controls = network.tokenizer.controls
    return {name.strip("<>"): controls[name] for name in SPECIALS if controls[name] < size}


def _config(
    network: MultiTaskModel, tasks: list[Task], model_type: str, task_kind: str, size: int
) -> dict[str, Any]:
    earlier = network.imported["config"] if network.imported else {}
    config = {k: v for k, v in earlier.items() if k not in _DROPPED_KEYS}
    if earlier.get("model_type") != model_type:
        config = {}
    context = max(task.context for task in tasks)
    config |= write_config(network.transformer.config, model_type, task_kind, context)
    config["vocab_size"] = size
    ids = _special_ids(network, size)
    config |= {f"{name}_token_id": ids.get(name) for name in ("bos", "eos", "pad")}
    if model_type == "modernbert":
        config |= {"cls_token_id": ids["bos"], "sep_token_id": ids["sep"]}
    if task_kind in LABELLING_TASKS:
        config["id2label"] = dict(enumerate(network.options.labels))
        config["label2id"] = {label: i for i, label in config["id2label"].items()}
    if model_type in ("eurobert", "xlm"):
        config["mask_token_id"] = ids["mask"]
    if model_type == "xlm":
        config |= {f"{name}_index": ids[name] for name in ("bos", "eos", "pad", "unk", "mask")}
        if network.options.lang_embed:
            config["lang2id"] = {name: i for i, name in enumerate(network.languages.names)}
    first_position = network.transformer.config.first_position
    if first_position and first_position != ids["pad"] + 1:
        raise Unsupported("RoBERTa counts positions from the id of its padding, which has moved")
    return config


def _weights(task: Task, model_type: str, size: int) -> dict[str, Tensor]:
    weights = {name: weight.cpu() for name, weight in task.transformer.state_dict().items()}
    for name in weights.keys() & VOCABULARY_WEIGHTS:
        weights[name] = weights[name][:size]
    if model_type == "xlm" and (table := weights.pop("segment_embedding.weight", None)) is not None:
        # Without `langs`, transformers adds no language embedding. Moving the first language's
        # into the position embeddings makes it the default, and leaves every sum unchanged.
        weights["position_embedding.weight"] = weights["position_embedding.weight"] + table[0]
        if len(table) > 1:
            weights["segment_embedding.weight"] = table - table[0]
    if task.exports_as is None or task.exports_as not in LABELLING_TASKS:
        return to_hf_weights(weights, FAMILIES[model_type])
    # ModernBERT's heads all begin with the same dense layer.
    unused = tuple(n for n in LANGUAGE_HEAD if (model_type, n) != ("modernbert", "before_head."))
    body = {name: w for name, w in weights.items() if not name.startswith(unused)}
    own, names = task.state_dict(), FAMILIES[model_type].label_head_names(task.exports_as)
    return to_hf_weights(body, FAMILIES[model_type]) | {
        names[name]: own[name].cpu() for name in names
    }


def _templates(tasks: list[Task], task_kind: str) -> tuple[Template, Template] | None:
    """Return the special-token templates for a text and a pair; None keeps an imported one's."""
    task = min(tasks, key=lambda task: task.data.parallel)
    opening, eos = export_opening(task), task.tokenizer.eos_id
    frame = task.tokenizer.splitter.frame
    has_pairs = any(each.data.parallel for each in tasks)
    if task_kind == "causal":
        is_unchanged = frame and not frame.closing and opening == list(frame.opening)
        return None if is_unchanged else ([*opening, "A"], [*opening, "A", *opening, "B"])
    if frame and ((frame.opening and frame.closing) or (task_kind == "masked" and not has_pairs)):
        return None
    before, after = task.layout.around_sentence()
    if has_pairs:
        return [*before, "A", *after], [
            *task.layout.frame.opening,
            "A",
            *task.layout.between,
            "B",
            eos,
        ]
    between = task.layout.between if task_kind == "classifier" else after
    return [*before, "A", *after], [*before, "A", *between, "B", *after]


def _tokenizer_config(
    network: MultiTaskModel, tasks: list[Task], model_type: str, size: int
) -> dict[str, Any]:
    tokens, ids = network.tokenizer.tokens, _special_ids(network, size)
    if FAMILIES[model_type].architecture.endswith("bert"):
        ids["cls"] = ids["bos"]
    template = network.imported and network.imported["chat_template"]
    if network.imported and "pad" not in ids and network.imported["pad_token"] in tokens:
        ids["pad"] = tokens.index(network.imported["pad_token"])
    return {
        # The classes named after models rebuild parts of tokenizer.json; this one takes it whole.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max(task.context for task in tasks),
        "model_input_names": [
            "input_ids",
            *["token_type_ids"] * (model_type == "bert"),
            "attention_mask",
        ],
        "clean_up_tokenization_spaces": False,
        **{f"{name}_token": tokens[i] for name, i in ids.items()},
        **({"chat_template": template} if template else {}),
    }


def _generation_config(
    network: MultiTaskModel, config: dict[str, Any], size: int
) -> dict[str, Any]:
    tokenizer = network.tokenizer
    written = [i for task in network.by_name.values() for i in written_controls(task)]
    never_written = sorted(
        {i for i in tokenizer.controls.values() if i < size} - {tokenizer.eos_id, *written}
    )
    ids = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if not network.imported:
        return ids | {"suppress_tokens": never_written}
    stops = [tokenizer.tokens.index(t) for t in network.imported["stops"] if t in tokenizer.tokens]
    stops = list(dict.fromkeys([*stops, tokenizer.eos_id]))
    return ids | ({"eos_token_id": stops} if len(stops) > 1 else {})


def _json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False) + "\n"

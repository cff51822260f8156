"""Bringing what earlier versions stored up to date. No other module knows about the past.

To rename a stored field or to add one, raise `FORMAT` and add a step to `upgrade`. To add an
option, or to change a default, give the behaviour that older runs had in `_ABSENT_OPTIONS`.
"""

import copy
from collections.abc import Mapping
from typing import Any

FORMAT = 2  # of checkpoints

State = dict[str, Any]

# What a run did if its options lack one of these, which later versions added.
_ABSENT_OPTIONS: dict[str, Any] = {
    "architecture": "llama",
    "calibrate": False,
    "count_init": False,
    "decoded_rows": 200,
    "expected_passes": 0.0,
    "finetune_share": 0.0,
    "lexicon": False,
    "link_weight": 0.0,
    "logit_adjustment": 0.0,
    "mask_alpha": 0.0,
    "paced": (),
    "rdrop_weight": 0.0,
    "record_len": 0,
    "reverse_share": 0.5,
    "spread_masks": False,
    "substitution_share": 0.0,
    "subword_dropout": 0.0,
    "synthetic_share": 0.7,
    "target_position": 0,
    "topic_share": 0.0,
    "train_on_all": True,
    "translate_train": 0.0,
    "trim_keep": "used",
    "use_placeholders": False,
    "valid_pairs": 1000,
    "valid_share": 1.0,
    "weight_init": "tuned",
}
_UNSET_BATCH_TOKENS = 2048
_LARGEST_VOCABULARY = 10**9  # --vocab-size once had no upper bound

# The defaults that 0.1.0 gave a run with --init, and so each later stage of a recipe.
_STAGE_DEFAULTS: dict[str, Any] = {
    "lexicon": False,
    "logit_adjustment": 0.0,
    "ngrams": False,
    "precision": "auto-gpu",
    "record_len": 0,
    "reverse_share": 0.5,
    "src_maxlen": 128,
    "tgt_maxlen": 128,
    "train_on_all": True,
    "translate_share": 0.75,
    "trust_data": True,
    "valid_pairs": 1000,
    "valid_share": 1.0,
}
_TASKS_KEPT_BY_INIT = {"prompted", "table", "tag"}  # after any other, a run was causal

_RENAMED_IN_MODEL = {
    "gated_dim": "intermediate_size",
    "rotary_stretch": "rope_scaling",
    "shared_heads": "kv_heads",
}
_RENAMED_IN_PROGRESS = {"trouble": "skipped_updates"}

# A run's options.toml lists at least 50 options, and a preset that someone wrote has a few.
_FEWEST_RECORDED_OPTIONS = 40


def upgrade(state: Mapping[str, Any]) -> State:
    """Return a checkpoint or an adapter as this version would have stored it."""
    upgraded = dict(state)
    upgraded["args"] = _upgrade_options(state["args"])
    # Without this list, any option may belong to a task that the reader does not know.
    upgraded.setdefault("task_options", list(state["args"]))
    upgraded.setdefault("lexicons", {})
    upgraded.setdefault("base_lexicons", {})
    if upgraded.get("format") == 1:
        _from_format_1(upgraded)
    _upgrade_tagged_layouts(upgraded)
    if "adapters" in upgraded:
        adapters = upgraded["adapters"]
        upgraded["adapters"] = {name: upgrade(adapter) for name, adapter in adapters.items()}
    return upgraded


def _from_format_1(state: State) -> None:
    state["format"] = 2
    state["args"] = _in_float32_on_cpus(state["args"])
    state["model"] = _renamed(state["model"], _RENAMED_IN_MODEL)
    state.setdefault("imported", None)
    state.setdefault("adapters", {})
    state.setdefault("code_fingerprint", None)  # It is taken to have run the stock code.
    state.setdefault("inherited_rows", 0)
    state.setdefault("file_layouts", {})  # so its files are guessed at anew
    state["slow_embeddings"] = state["args"]["count_init"] and state["args"]["task"] == "causal"
    state.pop("reader", None)
    if "progress" in state:
        state["progress"] = _renamed(state["progress"], _RENAMED_IN_PROGRESS)
        state["progress"].setdefault("scores", {})
    if "monitor" in state:
        state["monitor"] = {"least_seconds": 0.0} | state["monitor"]


def _upgrade_tagged_layouts(state: State) -> None:
    """CoNLL once had a dialect of its own, and only its first column could number sentences."""
    state["file_layouts"] = copy.deepcopy(state.get("file_layouts", {}))
    for readings in state["file_layouts"].values():
        for reading in readings:
            layout = reading["layout"]
            extras = layout["extras"]
            if "numbers_sentences" not in extras:
                continue
            delimiter = extras["comma"] or ("\t" if extras["has_tabs"] else " ")
            layout["dialect"] = {"delimiter": delimiter, "quoted": bool(extras["comma"])}
            layout["extras"] = {
                "id_columns": [0] if extras["numbers_sentences"] else [],
                "ends_at_blanks": True,
                "position_column": -1,
                "ends_at_stops": False,
            }


def _in_float32_on_cpus(options: State) -> State:
    """In 0.1.0, that is what `auto` meant."""
    if options.get("precision", "auto") == "auto":
        return options | {"precision": "auto-gpu"}
    return options


def _renamed(fields: Mapping[str, Any], names: Mapping[str, str]) -> State:
    return {names.get(name, name): value for name, value in fields.items()}


def _upgrade_options(options: Mapping[str, Any]) -> State:
    upgraded = dict(options)
    for name, value in _ABSENT_OPTIONS.items():
        if upgraded.get(name) is None:
            upgraded[name] = value
    upgraded.setdefault("ngrams", False)  # None is one of its values
    if not upgraded.get("batch_size") and not upgraded.get("batch_tokens"):
        upgraded["batch_tokens"] = _UNSET_BATCH_TOKENS
    if isinstance(upgraded.get("vocab_size"), int):
        upgraded["vocab_size"] = min(upgraded["vocab_size"], _LARGEST_VOCABULARY)
    return upgraded


def upgrade_preset(options: Mapping[str, Any], is_current: bool) -> State:
    """Return a preset's options. `is_current` if the file says that this version wrote it.

    An old run's options.toml describes the whole run, so what it leaves out must not be fitted to
    the data now. Any other preset sets only what it names.
    """
    upgraded = dict(options)
    if upgraded.get("preset") == "auto":  # every preset now builds on the fitted defaults
        del upgraded["preset"]
    if is_current or len(upgraded) < _FEWEST_RECORDED_OPTIONS:
        return upgraded
    is_new_classifier = upgraded.get("task") == "classify" and not upgraded.get("init")
    if is_new_classifier and upgraded.get("optimizer") == "muon":
        upgraded.setdefault("lr", 0.01)
    return _in_float32_on_cpus(_upgrade_options(upgraded))


def upgrade_plan(plan: Mapping[str, Any]) -> State:
    """Return a recipe's stages.json. It keeps its format, for `upgrade_stage`."""
    return {"format": 1, **plan}


def upgrade_stage(stage: Mapping[str, Any], plan_format: int, before: Mapping[str, Any]) -> State:
    """Return a later stage's options, so that it trains as it was planned.

    `before` is the checkpoint of the stage that it starts from.
    """
    if plan_format > 1:
        return dict(stage)
    earlier = before["args"]
    defaults = dict(_STAGE_DEFAULTS)
    defaults["target_position"] = earlier["target_position"]
    if earlier["preset"] == "auto" and not earlier["init"]:
        defaults["src_maxlen"] = earlier["src_maxlen"]
        defaults["tgt_maxlen"] = earlier["tgt_maxlen"]

    keeps_task = before["imported"] or earlier.get("adapter")
    if keeps_task or _TASKS_KEPT_BY_INIT & set(earlier["task"].split("+")):
        defaults["task"] = earlier["task"]
    else:
        defaults["task"] = "causal"
    if stage.get("template"):
        defaults["task"] = "prompted"

    # Back-translation and tagging have always been chosen by their own scores.
    tasks = stage.get("task", defaults["task"]).split("+")
    is_plain_tuning = not (keeps_task or stage.get("adapter"))
    if tasks == ["classify"] and is_plain_tuning and stage.get("optimizer", "muon") == "muon":
        defaults |= {"lr": 0.01, "dropout": earlier["dropout"], "subword_dropout": 0.0}
    has_budget = any(name in stage for name in ("max_epoch", "max_minutes", "max_update"))
    if tasks == ["classify"] and not has_budget:
        defaults["max_epoch"] = 10
    if "backtranslation" not in tasks:
        defaults["calibrate"] = False
        if "tag" not in tasks:
            defaults["best_metric"] = "valid/loss"
    return defaults | dict(stage)

"""The model card, and what an exported class cannot do."""

import html
import json
import re
from collections.abc import Mapping

from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR
from xlm.huggingface.families import LABELLING_TASKS
from xlm.huggingface.task_notes import export_limits
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.splitters import Subwords
from xlm.text.tokenizer import on_one_line

_PIPELINES = {
    "causal": "text-generation",
    "masked": "fill-mask",
    "classifier": "text-classification",
    "tagger": "token-classification",
}
_ABILITIES = {
    "causal": "continue text",
    "masked": "fill masks",
    "classifier": "label text",
    "tagger": "tag words",
}
_EXAMPLES = {
    # The text-generation pipeline decodes new tokens alone, which loses a subword's first space.
    "causal": """
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("PATH_OR_NAME")
model = AutoModelForCausalLM.from_pretrained("PATH_OR_NAME")
(ids,) = model.generate(**tokenizer("…", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(ids, skip_special_tokens=True))
""",
    "masked": """
from transformers import pipeline

print(pipeline("fill-mask", model="PATH_OR_NAME")("… {mask} …"))
""",
    "classifier": """
from transformers import pipeline

print(pipeline("text-classification", model="PATH_OR_NAME")("…"))
""",
    "tagger": """
from transformers import pipeline

print(pipeline("token-classification", model="PATH_OR_NAME")("…"))
""",
}


def limits_of(network: MultiTaskModel, model_type: str, task_kind: str) -> list[str]:
    options, tasks = network.options, network.by_name
    limits = [
        f"A {task_kind} class does not {_ABILITIES.get(t.exports_as or '', f'do the task {name}')}."
        for name, t in tasks.items()
        if t.exports_as != task_kind and not t.data.parallel
    ]
    limits += dict.fromkeys(each for t in tasks.values() for each in export_limits(t, task_kind))
    if options.lang_embed:
        limits.append(
            f"Input is read as {network.languages.names[0]} unless `langs` is passed (see "
            "config.lang2id). For a pair, also pass `position_ids` that restart at its second text."
        )

    if model_type == "xlm" and task_kind == "causal":
        limits.append("Its logits are right, but `generate` on this class is made for masks.")
    if model_type == "eurobert":
        limits.append("The class needs transformers 5.3 or later.")
    splitter = network.tokenizer.splitter
    if isinstance(splitter, Subwords) and not splitter.is_bpe:
        limits.append("Of two equally likely splits of a word, tokenizers may take the other.")
    return limits


def _as_text(text: str, keep: str = "") -> str:
    """Escape what Markdown or HTML would act on, since labels and markers are the user's."""
    marks = "".join({*"\\`*[]~|$"} - {*keep})
    escaped = re.sub(rf"[{re.escape(marks)}]|\b_|_\b", r"\\\g<0>", on_one_line(text))
    return html.escape(escaped, quote=False).replace("://", "\\://")


def model_card(
    network: MultiTaskModel,
    scores: Mapping[str, float],
    task_kind: str,
    model_class: str,
    limits: list[str],
) -> str:
    config, tokenizer = network.transformer.config, network.tokenizer
    languages = [n for n in network.languages.names if n not in (UNDETERMINED, *UNNAMED_PAIR)]
    base = network.imported and network.imported["name"]
    codes = dict.fromkeys(name.partition("_")[0].lower() for name in languages)
    header = {
        "library_name": "transformers",
        "pipeline_tag": _PIPELINES[task_kind],
        "language": [code for code in codes if code.isalpha() and len(code) in (2, 3)],
        "base_model": base,
    }
    was_trained = network.languages.counts is not None
    objectives = (": ".join(filter(None, [n, t.describe()])) for n, t in network.by_name.items())
    facts = {
        "Languages": ", ".join(languages) or "not named",
        "Objective": _as_text("; ".join(objectives)) if was_trained else task_kind,
        "Starts from": base and f"{base}, whose licence applies",
        "Class": f"`{model_class}`",
        "Size": f"{sum(p.numel() for p in network.transformer.parameters()) / 1e6:,.1f}M "
        f"parameters: {config.layers} layers of width {config.embed_dim}, {config.heads} heads",
        "Vocabulary": f"{tokenizer.splitter.kind}, {len(tokenizer.splitter.tokens):,} types",
    }
    example = _EXAMPLES[task_kind].format(mask=on_one_line(tokenizer.tokens[tokenizer.mask_id]))
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items() if value)]
    lines += [
        "---",
        "",
        f"# A {task_kind}{' language model' * (task_kind not in LABELLING_TASKS)}",
        "",
    ]
    lines += [f"- **{title}:** {fact}" for title, fact in facts.items() if fact]
    lines += ["", f"```python{example}```"]
    if scores:
        lines += ["", "## Validation scores", "", "Losses are in nats per target.", ""]
        lines += ["| Score | Value |", "|---|---|"]
        lines += [f"| `{name}` | {value:.3f} |" for name, value in scores.items()]
    if limits:
        lines += ["", "## Limits", "", *(f"- {_as_text(limit, keep='`')}" for limit in limits)]
    return "\n".join(lines) + "\n"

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

# These three tables are by the kind of class.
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

# Markdown acts on these wherever they stand,
_MARKDOWN_MARKS = "\\`*[]~|$"
# on an underscore unless it is between letters or digits, and on what makes an address a link.
_MARKS_IN_CONTEXT = r"(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@(?=[\w-]+\.)"
# A score's name of only these characters can stand in a code span, within a table.
_PLAIN_NAME = re.compile(r"[\w/@.+-]+")


def limits_of(network: MultiTaskModel, model_type: str, kind: str) -> list[str]:
    """List where the exported class does less than the model does in xlm."""
    limits = []
    for name, task in network.by_name.items():
        # A task of pairs says for itself what is lost, in `export_limits`.
        if task.exports_as != kind and not task.data.parallel:
            ability = _ABILITIES.get(task.exports_as or "", f"do the task {name}")
            limits.append(f"A {kind} class does not {ability}.")
    for task in network.by_name.values():
        for limit in export_limits(task, kind):
            if limit not in limits:
                limits.append(limit)

    if network.options.lang_embed:
        limits.append(
            f"Input is read as {network.languages.names[0]} unless `langs` is passed (see "
            "config.lang2id). For a pair, also pass `position_ids` that restart at its second text."
        )
    if model_type == "xlm" and kind == "causal":
        limits.append("Its logits are right, but `generate` on this class is made for masks.")
    if model_type == "eurobert":
        limits.append("The class needs transformers 5.3 or later.")
    splitter = network.tokenizer.splitter
    if isinstance(splitter, Subwords) and not splitter.is_bpe:
        limits.append("Of two equally likely splits of a word, tokenizers may take the other.")
    return limits


def model_card(
    network: MultiTaskModel,
    scores: Mapping[str, float],
    kind: str,
    model_class: str,
    limits: list[str],
) -> str:
    """Return the text of README.md."""
    title = f"# A {kind}" if kind in LABELLING_TASKS else f"# A {kind} language model"
    tokenizer = network.tokenizer
    example = _EXAMPLES[kind].format(mask=on_one_line(tokenizer.tokens[tokenizer.mask_id]))
    paragraphs = [
        _metadata(network, kind),
        title,
        _facts(network, kind, model_class),
        f"```python{example}```",
    ]
    if scores:
        paragraphs.append("## Validation scores")
        paragraphs.append("Losses are in nats per target.")
        paragraphs.append(_score_table(scores))
    if limits:
        paragraphs.append("## Limits")
        paragraphs.append("\n".join(f"- {_escape(limit, keep_code=True)}" for limit in limits))
    return "\n\n".join(paragraphs) + "\n"


def _metadata(network: MultiTaskModel, kind: str) -> str:
    """Return the YAML header, by which the hub files the model."""
    # The hub takes only ISO 639 codes, so `yor_Latn` becomes `yor`, and `news` is left out.
    codes = []
    for language in _named_languages(network):
        code = language.partition("_")[0].lower()
        if code.isalpha() and len(code) in (2, 3) and code not in codes:
            codes.append(code)

    fields = {
        "library_name": "transformers",
        "pipeline_tag": _PIPELINES[kind],
        "language": codes,
        "base_model": _base_model(network),
    }
    # JSON is valid YAML, and quotes `no`, which YAML would take for false and not Norwegian.
    lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items() if value]
    return "\n".join(["---", *lines, "---"])


def _facts(network: MultiTaskModel, kind: str, model_class: str) -> str:
    config = network.transformer.config
    splitter = network.tokenizer.splitter
    parameters = sum(parameter.numel() for parameter in network.transformer.parameters())
    facts = {
        "Languages": _escape(", ".join(_named_languages(network))) or "not named",
        "Objective": _objective(network, kind),
    }
    base_model = _base_model(network)
    if base_model:
        facts["Starts from"] = f"{_escape(base_model)}, whose licence applies"
    facts["Class"] = f"`{model_class}`"
    facts["Size"] = (
        f"{parameters / 1e6:,.1f}M parameters: {config.layers} layers of width "
        f"{config.embed_dim}, {config.heads} heads"
    )
    facts["Vocabulary"] = f"{splitter.kind}, {len(splitter.tokens):,} types"
    return "\n".join(f"- **{title}:** {fact}" for title, fact in facts.items())


def _objective(network: MultiTaskModel, kind: str) -> str:
    if network.languages.counts is None:
        return kind  # xlm has only imported the model, and does not know how it was trained.
    objectives = []
    for name, task in network.by_name.items():
        description = task.describe()
        objectives.append(f"{name}: {description}" if description else name)
    return _escape("; ".join(objectives))


def _score_table(scores: Mapping[str, float]) -> str:
    rows = ["| Score | Value |", "|---|---|"]
    for name, value in scores.items():
        # A tagger has a score for each type of span, and no escape works inside a code span.
        cell = f"`{name}`" if _PLAIN_NAME.fullmatch(name) else _escape(name)
        rows.append(f"| {cell} | {value:.3f} |")
    return "\n".join(rows)


def _named_languages(network: MultiTaskModel) -> list[str]:
    placeholders = (UNDETERMINED, *UNNAMED_PAIR)
    return [name for name in network.languages.names if name not in placeholders]


def _base_model(network: MultiTaskModel) -> str | None:
    """Return the hub id of the model that this one started from, if it was downloaded by one."""
    return network.imported["name"] if network.imported else None


def _escape(text: str, keep_code: bool = False) -> str:
    """Escape what Markdown or HTML would act on, since labels and markers are the user's."""
    marks = _MARKDOWN_MARKS
    if keep_code:
        marks = marks.replace("`", "")
    pattern = f"[{re.escape(marks)}]|{_MARKS_IN_CONTEXT}"
    text = re.sub(pattern, r"\\\g<0>", on_one_line(text), flags=re.IGNORECASE)
    return html.escape(text, quote=False)

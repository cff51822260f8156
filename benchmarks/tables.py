"""Teach bert-base to name the hidden columns of Wikipedia's tables, and print a Markdown table.

    pip install -e '.[hub]'
    python -m benchmarks.tables DATA runs/tables

DATA holds wikitablequestions/tables.{train,valid}.jsonl. The run is kept: the command resumes
it, or only scores it again.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import xlm
from benchmarks.command import describe_machine, parser_for, require_data, row, table
from benchmarks.lab import Lab, effort
from xlm.tables.snapshot import snapshot
from xlm.tables.table import Table, as_table

_BASE = "google-bert/bert-base-uncased"
_FLAGS = {"task": "table", "init": _BASE, "batch_tokens": 768, "attention_dropout": 0}
_FILES = [f"wikitablequestions/tables.{split}.jsonl" for split in ("train", "valid")]
# How untouched BERT is shown a column, and what stands between two. The first is the task's own.
_WORDINGS = {
    "{name} | {type} | {value}": " [SEP] ",
    "{name} : {value}": " ; ",
    "{name} : {value} .": " ",
    "the {name} is {value} .": " ",
    "{name} = {value}": " | ",
}
_TRIALS = 300  # training tables that choose among them


@dataclass(frozen=True)
class Question:
    sheet: Table  # with the name hidden
    place: int
    name: str
    is_new: bool  # Wikipedia repeats headers, and no training table has this one


def _plain(name: str) -> str:
    """BERT's vocabulary keeps neither case nor spacing."""
    return "".join(name.casefold().split())


def _read(path: Path) -> list[Table]:
    return [as_table(json.loads(line)) for line in path.read_bytes().splitlines()]


def _questions(sheets: Sequence[Table], each: int, train: Sequence[Table] = ()) -> list[Question]:
    rng, questions = random.Random(0), []
    known = {tuple(map(_plain, sheet.header)) for sheet in train}
    for sheet in sheets:
        named = [place for place, name in enumerate(sheet.header) if name]
        is_new = tuple(map(_plain, sheet.header)) not in known
        for place in rng.sample(named, min(each, len(named))):
            header = [*sheet.header[:place], "<mask>", *sheet.header[place + 1 :]]
            hidden = Table(sheet.context, header, sheet.rows)
            questions.append(Question(hidden, place, sheet.header[place], is_new))
    return questions


def _shuffled(question: Question, rng: random.Random) -> Question:
    """Each column gets another's values, and with them their type."""
    sheet = question.sheet
    order = rng.sample(range(len(sheet.header)), len(sheet.header))
    giver = dict(zip(order, order[1:] + order[:1], strict=True))
    rows = sheet.select_columns([giver[place] for place in range(len(order))]).rows
    return replace(question, sheet=Table(sheet.context, sheet.header, rows))


def _first_new(names: Sequence[str], question: Question) -> str:
    """Like the trained model, no guess is a separator or a name that the table shows."""
    shown = {*map(_plain, question.sheet.header), "|", "[sep]", "[unk]"}
    return next(name for name in names if _plain(name) not in shown)


def _trained(model: xlm.Model, questions: Sequence[Question]) -> list[str]:
    def shown(question: Question) -> dict[str, Any]:
        """Without the columns that never had a name, which `generate` would name too."""
        named = [place for place, name in enumerate(question.sheet.header) if name]
        return vars(question.sheet.select_columns(named))

    names: list[str] = model.generate(list(map(shown, questions)))
    return names


def _as_text(question: Question, wording: str, masks: int) -> tuple[str, str]:
    """The trained model's context and row, with the true type and up to 15 columns."""
    sheet, near = question.sheet, slice(max(0, question.place - 7), question.place + 8)
    columns = zip(sheet.header, sheet.numeric, snapshot(sheet, 1)[0], strict=True)
    cells = [
        wording.format(
            name=name.replace("<mask>", "[MASK]" * masks),
            type="number" if numeric else "text",
            value=" ".join(value.split()[:12]),
        )
        for name, numeric, value in columns
    ]
    return sheet.context, _WORDINGS[wording].join(cells[near])


class _Untouched:
    """BERT as transformers runs it."""

    def __init__(self) -> None:
        from transformers import AutoModelForMaskedLM, AutoTokenizer, logging

        logging.set_verbosity_error()  # it lists the weights that no masked LM uses
        logging.disable_progress_bar()
        self.tokenizer = AutoTokenizer.from_pretrained(_BASE)
        self.model = AutoModelForMaskedLM.from_pretrained(_BASE)

    @torch.inference_mode()
    def _name(self, question: Question, wording: str, masks: int) -> str:
        texts = _as_text(question, wording, masks)
        inputs = self.tokenizer(*texts, truncation=True, return_tensors="pt")
        is_mask = inputs.input_ids == self.tokenizer.mask_token_id
        logits = self.model.cls(self.model.bert(**inputs).last_hidden_state[is_mask])
        return _first_new(self.tokenizer.batch_decode(logits.topk(50).indices.T), question)

    def names(self, questions: Sequence[Question], wording: str, told: bool = False) -> list[str]:
        """With one mask, or if `told` with as many as the name has tokens."""
        lengths = (len(self.tokenizer.tokenize(q.name)) if told else 1 for q in questions)
        return [self._name(q, wording, n) for q, n in zip(questions, lengths, strict=True)]


def _hits(names: Sequence[str], questions: Sequence[Question]) -> list[bool]:
    return [_plain(name) == _plain(q.name) for name, q in zip(names, questions, strict=True)]


def _with_error(hits: Sequence[bool]) -> str:
    share = sum(hits) / len(hits)
    return f"{share:.1%} ± {(share * (1 - share) / len(hits)) ** 0.5:.1%}"


def _report(title: str, names: Sequence[str], questions: Sequence[Question]) -> None:
    hits = _hits(names, questions)
    new = [hit for hit, question in zip(hits, questions, strict=True) if question.is_new]
    row(title, _with_error(hits), _with_error(new))


def _baselines(train: Sequence[Table], questions: Sequence[Question]) -> None:
    counts = Counter(_plain(name) for sheet in train for name in sheet.header if name)
    commonest = [name for name, _ in counts.most_common(100)]
    _report("the commonest name", [_first_new(commonest, q) for q in questions], questions)

    bert, trials = _Untouched(), _questions(random.Random(0).sample(train, _TRIALS), 1)
    best = max(_WORDINGS, key=lambda each: sum(_hits(bert.names(trials, each), trials)))
    shown = best.replace("|", r"\|")
    own = next(iter(_WORDINGS))
    _report("untouched, in the task's wording", bert.names(questions, own), questions)
    _report(f"untouched, in its best wording, `{shown}`", bert.names(questions, best), questions)
    _report("the same, told the name's length", bert.names(questions, best, told=True), questions)


def main() -> None:
    parser = parser_for("tables", __doc__, ["baselines", "trained"])
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--minutes", type=float, default=30, help="of training (default: 30)")
    parser.add_argument("--columns", type=int, default=2, help="of each table (default: 2)")
    options = parser.parse_args()
    require_data(parser, options.data, _FILES)
    train, valid = (options.data / name for name in _FILES)
    sheets = _read(train)
    questions = _questions(_read(valid), options.columns, sheets)
    print(describe_machine("transformers"))
    new = sum(question.is_new for question in questions)
    heads = f"All {len(questions)}", f"The {new} with new headers"
    table("Hidden columns of the validation tables that are named exactly", ["", *heads])
    if "baselines" in options.only:
        _baselines(sheets, questions)
    if "trained" in options.only:
        options.runs.mkdir(parents=True, exist_ok=True)
        lab = Lab(options.data, options.runs.absolute())
        # With no --valid, a slice of the training tables chooses the checkpoint.
        run = lab.train("bert", **_FLAGS, train=train, max_minutes=options.minutes)
        model, rng, spent = xlm.load(run), random.Random(0), effort(run)
        title = f"trained: {spent['minutes']:.0f} minutes, {spent['updates']} updates"
        _report(title, _trained(model, questions), questions)
        shuffled = [_shuffled(question, rng) for question in questions]
        _report("trained, on values shuffled between columns", _trained(model, shuffled), questions)


if __name__ == "__main__":
    main()

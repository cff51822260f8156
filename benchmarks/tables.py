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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import xlm
from benchmarks.command import describe_machine, parser_for, require_data, row, table
from benchmarks.lab import Lab, effort
from xlm.data.sheet_files import given_sheet
from xlm.data.sheets import Sheet
from xlm.data.snapshot import snapshot

_BASE = "google-bert/bert-base-uncased"
_FLAGS = {"task": "table", "init": _BASE, "batch_tokens": 768, "attention_dropout": 0}
_FILES = [f"wikitablequestions/tables.{split}.jsonl" for split in ("train", "valid")]


@dataclass(frozen=True)
class Question:
    sheet: Sheet  # with the name hidden
    place: int
    name: str


def _plain(name: str) -> str:
    """BERT's vocabulary keeps neither case nor spacing."""
    return "".join(name.casefold().split())


def _read(path: Path) -> list[Sheet]:
    return [given_sheet(json.loads(line)) for line in path.read_bytes().splitlines()]


def _questions(sheets: Sequence[Sheet], each: int) -> list[Question]:
    rng, questions = random.Random(0), []
    for sheet in sheets:
        named = [place for place, name in enumerate(sheet.header) if name]
        for place in rng.sample(named, min(each, len(named))):
            header = [*sheet.header[:place], "<mask>", *sheet.header[place + 1 :]]
            hidden = Sheet(sheet.context, header, sheet.rows)
            questions.append(Question(hidden, place, sheet.header[place]))
    return questions


def _shuffled(question: Question, rng: random.Random) -> Question:
    """Each column gets another's values, and with them their type."""
    sheet = question.sheet
    order = rng.sample(range(len(sheet.header)), len(sheet.header))
    giver = dict(zip(order, order[1:] + order[:1], strict=True))
    rows = sheet.columns([giver[place] for place in range(len(order))]).rows
    return Question(Sheet(sheet.context, sheet.header, rows), question.place, question.name)


def _first_new(names: Sequence[str], question: Question) -> str:
    """Like the trained model, no guess is a separator or a name that the table shows."""
    shown = {*map(_plain, question.sheet.header), "|", "[sep]", "[unk]"}
    return next(name for name in names if _plain(name) not in shown)


def _trained(model: xlm.Model, questions: Sequence[Question]) -> list[str]:
    def shown(question: Question) -> dict[str, Any]:
        """Without the columns that never had a name, which `generate` would name too."""
        named = [place for place, name in enumerate(question.sheet.header) if name]
        return vars(question.sheet.columns(named))

    names: list[str] = model.generate(list(map(shown, questions)))
    return names


def _as_text(question: Question, masks: int) -> tuple[str, str]:
    """The trained model's context and row, with the true type and up to 15 columns."""
    sheet, near = question.sheet, slice(max(0, question.place - 7), question.place + 8)
    columns = zip(sheet.header, sheet.numeric, snapshot(sheet, 1)[0], strict=True)
    cells = [
        f"{name.replace('<mask>', '[MASK]' * masks)} | {'number' if numeric else 'text'} | "
        + " ".join(value.split()[:12])
        for name, numeric, value in columns
    ]
    return sheet.context, " [SEP] ".join(cells[near])


@torch.inference_mode()
def _untouched(questions: Sequence[Question]) -> tuple[list[str], list[str]]:
    """By transformers: with one mask, and with as many as the name has tokens."""
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(_BASE),
        AutoModelForMaskedLM.from_pretrained(_BASE),
    )

    def guess(question: Question, masks: int) -> str:
        inputs = tokenizer(*_as_text(question, masks), truncation=True, return_tensors="pt")
        states = model.bert(**inputs).last_hidden_state[inputs.input_ids == tokenizer.mask_token_id]
        ranked = model.cls(states).topk(50).indices.T
        return _first_new(tokenizer.batch_decode(ranked), question)

    one = [guess(question, 1) for question in questions]
    lengths = [len(tokenizer.tokenize(question.name)) for question in questions]
    told = zip(questions, lengths, one, strict=True)
    return one, [guess(question, n) if n > 1 else name for question, n, name in told]


def _report(title: str, names: Sequence[str], questions: Sequence[Question]) -> None:
    hits = [_plain(name) == _plain(q.name) for name, q in zip(names, questions, strict=True)]
    share = sum(hits) / len(hits)
    row(title, f"{share:.1%} ± {(share * (1 - share) / len(hits)) ** 0.5:.1%}")


def main() -> None:
    parser = parser_for("tables", __doc__, ["baselines", "trained"])
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--minutes", type=float, default=30, help="of training (default: 30)")
    parser.add_argument("--columns", type=int, default=2, help="of each table (default: 2)")
    options = parser.parse_args()
    require_data(parser, options.data, _FILES)
    train, valid = (options.data / name for name in _FILES)
    questions = _questions(_read(valid), options.columns)
    print(describe_machine("transformers"))
    table(f"{len(questions)} hidden columns of the validation tables", "", "Named exactly")
    if "baselines" in options.only:
        counts = Counter(_plain(name) for sheet in _read(train) for name in sheet.header if name)
        commonest = [name for name, _ in counts.most_common(100)]
        _report("the commonest name", [_first_new(commonest, q) for q in questions], questions)
        one, told = _untouched(questions)
        _report("untouched, with one mask", one, questions)
        _report("untouched, told the name's length", told, questions)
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

"""Fine-tune distilgpt2 with the shipped templates, and print Markdown tables.

    pip install -e '.[hub,scores]'
    python -m benchmarks.prompted DATA runs/prompted

DATA holds e2e/, vquanda/, personachat/, coqa/ and scitldr/, as docs/results.md describes.
Runs are kept: the command resumes them, or only scores them again.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.command import describe_machine, parser_for, require_data, row, table
from benchmarks.lab import Lab, effort

_BASE = {"init": "distilbert/distilgpt2"}
_WAYS: dict[str, dict[str, Any]] = {
    "adapter": {"adapter": "task:256"},
    "full": {"lr": 2e-4, "batch_tokens": 768, "dropout": 0, "attention_dropout": 0},
}
_SPARQL_TEMPLATES = ("sparql", "sparql-knowledge", "sparql-masked")
_CHOOSING = 40  # validation records that choose a run's best checkpoint
# Each template's data: what it trains on, and what it is scored on.
_SHORT_RUNS = {
    "dialogue": ("personachat/valid.en.jsonl", "personachat/test.en.jsonl", 20),
    "qa": ("coqa/valid.jsonl", "coqa/test.jsonl", 100),
    "summary": ("scitldr/train.jsonl", "scitldr/test.jsonl", 100),
}


def _trained_share(run: Path) -> float:
    state = torch.load(run / "checkpoint_last.pt", weights_only=True, mmap=True)
    sizes = {name: weight.numel() for name, weight in state["weights"].items()}
    in_adapters = sum(size for name, size in sizes.items() if "adapters" in name)
    return in_adapters / sum(sizes.values()) if in_adapters else 1


def e2e(lab: Lab, minutes: float) -> None:
    table(
        f"E2E's test set, after {minutes:g} minutes",
        ["", "Parameters trained", "Updates", "BLEU", "ROUGE-L", "Signature"],
    )
    valid = lab.head(lab.data / "e2e/valid.jsonl", _CHOOSING)
    data = {"template": "data-to-text", "train": lab.data / "e2e/train.jsonl", "valid": valid}
    for way, flags in _WAYS.items():
        run = lab.train(f"e2e-{way}", **_BASE, **data, **flags, max_minutes=minutes)
        scores = lab.evaluate(run, data=lab.data / "e2e/test.jsonl", metrics=["bleu", "rouge"])
        row(
            way,
            f"{_trained_share(run):.1%}",
            effort(run)["updates"],
            *(f"{scores[f'prompted/und/{name}']:.1f}" for name in ("bleu", "rougeL")),
            scores["prompted/und/bleu_signature"].replace("|", r"\|"),
        )


def sparql(lab: Lab, minutes: float, templates: Sequence[str] = _SPARQL_TEMPLATES) -> None:
    names = ["exact_match", "parses", "bleu", "token_f1", "token_f1_floor"]
    table(f"VQuAnDa's validation set, after {minutes:g} minutes", ["Template", "Given", *names])
    for template in templates:
        # With no --valid, a slice of the training set chooses the checkpoint.
        data = {"train": lab.data / "vquanda/train.jsonl", "template": template}
        run = lab.train(template, **_BASE, **_WAYS["adapter"], **data, max_minutes=minutes)
        metrics = names[:-1]
        scores = lab.evaluate(run, data=lab.data / "vquanda/valid.jsonl", metrics=metrics, beam=1)
        given = "the question" if template == "sparql" else "the gold entities too"
        row(f"`{template}`", given, *(f"{scores[f'prompted/und/{name}']:.1f}" for name in names))


def short(lab: Lab, minutes: float) -> None:
    table(
        f"Perplexity of held-out targets, before and after {minutes / 10:g} minutes",
        ["Template", "Trained on", "Scored on", "Before", "After"],
    )
    budgets = {"before": {"max_update": 1, "lr": 1e-12}, "after": {"max_minutes": minutes / 10}}
    for template, (train, test, records) in _SHORT_RUNS.items():
        data = {"train": f"en={lab.data / train}", "template": template, "adapter": "task"}
        perplexities = []
        for name, budget in budgets.items():
            run = lab.train(f"{template}-{name}", **_BASE, **data, **budget, show_samples=0)
            scored = f"en={lab.head(lab.data / test, records)}"
            scores = lab.evaluate(run, data=scored, metrics=["perplexity"])
            perplexities.append(f"{scores['prompted/en/perplexity']:.1f}")
        row(f"`{template}`", train, f"{test}, first {records}", *perplexities)


PARTS = {"e2e": (e2e, ["e2e"]), "sparql": (sparql, ["vquanda"])}
PARTS["short"] = (short, [name for names in _SHORT_RUNS.values() for name in names[:2]])


def main() -> None:
    parser = parser_for("prompted", __doc__, PARTS)
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--minutes", type=float, default=30, help="of a full run (default: 30)")
    options = parser.parse_args()
    require_data(parser, options.data, [name for part in options.only for name in PARTS[part][1]])
    options.runs.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for part in options.only:
        PARTS[part][0](Lab(options.data, options.runs.absolute()), options.minutes)


if __name__ == "__main__":
    main()

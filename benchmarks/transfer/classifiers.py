"""xlm-roberta-base, fine-tuned and chosen on English alone, and tested in other languages."""

from pathlib import Path
from typing import Any

from benchmarks.command import row, table
from benchmarks.lab import Lab, effort

_XNLI_ROWS = 600  # of each test set of 5,010, which would take two cores a quarter of an hour


def _transfer(lab: Lab, name: str, valid: Path, tests: dict[str, Path], **budget: Any) -> None:
    run = lab.train(
        name,
        task="classify",
        init="FacebookAI/xlm-roberta-base",
        freeze=["embeddings", 4],
        train=f"en={lab.data / name / 'train.en.tsv'}",
        valid=f"en={valid}",
        best_metric="classify/en/accuracy",
        **budget,
    )
    scores = lab.evaluate(run, data=[f"{language}={path}" for language, path in tests.items()])
    spent = effort(run)
    table(f"{name}: {spent['updates']} updates in {spent['minutes']:.1f} minutes", ["", *tests])
    for metric in ("accuracy", "macro_f1"):
        row(metric, *(f"{scores[f'classify/{language}/{metric}']:.1%}" for language in tests))


def sib200(lab: Lab) -> None:
    folder = lab.data / "sib200"
    tests = {language: folder / f"test.{language}.tsv" for language in ("en", "de", "fr", "zh")}
    _transfer(lab, "sib200", folder / "valid.en.tsv", tests, max_epoch=4)


def xnli(lab: Lab) -> None:
    folder = lab.data / "xnli"
    tests = {n: lab.head(folder / f"test.{n}.tsv", 1 + _XNLI_ROWS) for n in ("en", "de", "fr")}
    _transfer(lab, "xnli", lab.head(folder / "valid.en.tsv", 1 + 150), tests, max_update=300)

"""Translating with no pairs, and what plain text adds to pairs at equal time.

    python -m benchmarks.plain_text DATA --runs runs/plain-text

It needs the `bench` extra, two idle cores and about seven hours. --only picks rows, and finished
runs are not repeated. --side-by-side halves the time, by giving each run one core.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.lab import Lab, choose_rows, run_rows

_SCORES = ("bleu", "chrf", "chrf++", "length_ratio", "chrf_copy", "chrf_wrong_source")

Row = tuple[dict[str, Any], str]  # the flags of training, and the pairs to score


def _rows(lab: Lab) -> dict[str, Row]:
    def captions(language: str, start: int, end: int) -> str:
        return f"{language}={lab.part(lab.data / f'multi30k/train.{language}', start, end)}"

    rows: dict[str, Row] = {}
    for target in ("fr", "de"):  # no line has its translation in the other half
        train = [captions("en", 0, 14_500), captions(target, 14_500, 29_000)]
        flags = {"train": train, "valid": lab.multi30k("val", "en", target), "max_minutes": 30}
        test = lab.multi30k("test_2016_flickr", "en", target)
        rows[f"unsupervised-{target}"] = flags | {"preset": "unsupervised"}, test

    def compare(name: str, minutes: int, splits: list[str], *plain: str) -> None:
        train, valid, scored = splits
        flags = {"valid": valid, "max_minutes": minutes}
        rows[f"{name}-pairs"] = flags | {"task": "translation", "train": train}, scored
        both = {"task": "translation+backtranslation", "train": [train, *plain]}
        rows[f"{name}-plain"] = flags | both, scored

    first = [lab.multi30k("train", "en", "de", lines=3000)]
    first += [lab.multi30k(split, "en", "de") for split in ("val", "test_2016_flickr")]
    compare("multi30k", 30, first, captions("en", 3000, 16_000), captions("de", 16_000, 29_000))
    mafand = [lab.pair("mafand", split, "en", "yor") for split in ("train", "dev", "test")]
    compare("mafand", 60, mafand, f"yor={lab.data / 'yoruba-news/news.yor'}")
    folder = "americasnlp/aymara-spanish"
    aymara = [lab.pair(folder, split, "es", "aym") for split in ("train", "dev", "dev")]
    compare("aym", 60, aymara, f"aym={lab.data / 'aymara-wiki/wiki.aym'}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="as for low_resource, with the two plain texts")
    parser.add_argument("--side-by-side", action="store_true", help="two rows, on a core each")
    options, lab, rows = choose_rows(parser, _rows)

    def report(name: str) -> None:
        flags, data = rows[name]
        origin, target = data.partition("=")[0].split(",")
        run = lab.train(name, **flags)
        scores = lab.evaluate(run, data=data, to=target, metrics=[*_SCORES[:4], "floors"])
        figures = [f"{scores[f'translation/{origin}-{target}/{score}']:.2f}" for score in _SCORES]
        cells = [name, f"{origin}-{target}", str(flags["max_minutes"]), *figures]
        print("|", " | ".join(cells), "|", flush=True)

    print("| Row | Scored | Minutes |", " | ".join(_SCORES), "|\n" + "|---" * 9 + "|")
    run_rows(report, rows, options.side_by_side)


if __name__ == "__main__":
    main()

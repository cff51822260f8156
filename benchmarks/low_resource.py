"""Small, hard corpora with no flag but the data and the budget, each score beside its floors.

    python -m benchmarks.low_resource DATA --runs runs/low-resource

Run it alone on two cores. It takes three and a half hours; --only picks rows, and a finished run
is not repeated. Wixarika is for checking: no default is tuned on it.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from benchmarks.lab import Lab

_AMERICAS = {"aym": "aymara", "bzd": "bribri", "tar": "raramuri", "hch": "wixarika"}
_SCORES = ("bleu", "chrf", "chrf++", "length_ratio", "chrf_copy", "chrf_wrong_source")


@dataclass(frozen=True)
class Work:
    minutes: int
    train: list[str]
    valid: list[str]
    scored: list[str]


def _works(lab: Lab) -> dict[str, Work]:
    def pair(folder: str, split: str, *languages: str) -> str:
        paths = (str(lab.data / folder / f"{split}.{language}") for language in languages)
        return f"{','.join(languages)}={','.join(paths)}"

    def americas(minutes: int, *codes: str) -> Work:
        train, dev = (
            [pair(f"americasnlp/{_AMERICAS[code]}-spanish", split, "es", code) for code in codes]
            for split in ("train", "dev")
        )
        return Work(minutes, train, dev, dev)

    captions, czech = [lab.multi30k("val", "en", "de")], [lab.multi30k("val", "cs")]
    test = [lab.multi30k("test_2016_flickr", "en", "de")]
    mafand = ([pair("mafand", split, "en", "yor")] for split in ("train", "dev", "test"))
    return {
        "multi30k-3000": Work(10, [lab.multi30k("train", "en", "de", lines=3000)], *[captions] * 2),
        "mafand": Work(30, *mafand),
        **{code: americas(15, code) for code in _AMERICAS},
        "americas": americas(60, *_AMERICAS),
        "multi30k": Work(30, [lab.multi30k("train", "en", "de")], captions, test),
        "czech": Work(5, [lab.multi30k("train", "cs", lines=2000)], czech, czech),
    }


def _report(lab: Lab, name: str, work: Work) -> None:
    task = "translation" if "," in work.train[0].partition("=")[0] else "causal"
    run = lab.train(name, task=task, train=work.train, valid=work.valid, max_minutes=work.minutes)
    for data in work.scored:
        languages = data.partition("=")[0].split(",")
        subject = f"{task}/{'-'.join(languages)}"
        if task == "causal":
            bits = lab.evaluate(run, data=data)[f"{subject}/bits_per_byte"]
            cells = [f"{bits:.3f} bits per byte"]
        else:
            metrics = [*_SCORES[:4], "floors"]
            scores = lab.evaluate(run, data=data, to=languages[1], metrics=metrics)
            cells = [f"{scores[f'{subject}/{score}']:.2f}" for score in _SCORES]
        print("|", " | ".join([name, subject, str(work.minutes), *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="with multi30k/, mafand/ and americasnlp/")
    parser.add_argument("--runs", type=Path, required=True, help="folder for the runs")
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    works = _works(lab := Lab(options.data, options.runs))
    if not {*(options.only or ())} <= works.keys():
        parser.error(f"--only takes {', '.join(works)}")
    print("| Row | Scored | Minutes |", " | ".join(_SCORES), "|\n" + "|---" * 9 + "|")
    for name in options.only or works:
        _report(lab, name, works[name])


if __name__ == "__main__":
    main()

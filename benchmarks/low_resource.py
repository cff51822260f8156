"""Small, hard corpora with no flag but the data and the budget, each score beside its floors.

    python -m benchmarks.low_resource DATA --runs runs/low-resource [--eole eole-env/bin/eole]

It needs the `bench` extra, two idle cores and three and a half hours; eole adds 75 minutes.
--only picks rows, and xlm's finished runs are not repeated. No default is tuned on Wixarika.
"""

import argparse
import lzma
from dataclasses import dataclass
from pathlib import Path

import xlm
from benchmarks.lab import Lab, Scores, choose_rows
from benchmarks.recipe import published_bleu
from benchmarks.rival import RATES, Eole, lines_of

_AMERICAS = {"aym": "aymara", "bzd": "bribri", "tar": "raramuri", "hch": "wixarika"}
_SCORES = ("bleu", "chrf", "chrf++", "length_ratio", "chrf_copy", "chrf_wrong_source")


@dataclass(frozen=True)
class Work:
    minutes: int
    train: list[str]
    valid: list[str]
    scored: list[str]
    rival_types: int = 0  # the size of eole's vocabulary, where it takes part


def _works(lab: Lab) -> dict[str, Work]:
    def americas(minutes: int, *codes: str) -> Work:
        train, dev = (
            [lab.pair(f"americasnlp/{_AMERICAS[c]}-spanish", split, "es", c) for c in codes]
            for split in ("train", "dev")
        )
        return Work(minutes, train, dev, dev)

    captions = [lab.multi30k("val", "en", "de")]
    czech = [lab.multi30k("val", "cs")]
    first = [lab.multi30k("train", "en", "de", lines=3000)]
    test = [lab.multi30k("test_2016_flickr", "en", "de")]
    mafand = ([lab.pair("mafand", split, "en", "yor")] for split in ("train", "dev", "test"))
    return {
        "multi30k-3000": Work(10, first, captions, captions, rival_types=2000),
        "mafand": Work(30, *mafand, rival_types=4000),
        **{code: americas(15, code) for code in _AMERICAS},
        "americas": americas(60, *_AMERICAS),
        "multi30k": Work(30, [lab.multi30k("train", "en", "de")], captions, test),
        "czech": Work(5, [lab.multi30k("train", "cs", lines=2000)], czech, czech),
    }


def _paths(data: str) -> list[Path]:
    return [*map(Path, data.partition("=")[2].split(","))]


def _print_row(*cells: object, scores: Scores | None = None, prefix: str = "") -> None:
    figures = [f"{scores[prefix + name]:.2f}" for name in _SCORES] if scores else []
    print("|", " | ".join(map(str, [*cells, *figures])), "|", flush=True)


def print_header() -> None:
    print("| Row | Scored | Minutes |", " | ".join(_SCORES), "|\n" + "|---" * 9 + "|")


def print_translation(lab: Lab, run: Path, minutes: int, data: str) -> None:
    origin, target = data.partition("=")[0].split(",")
    scores = lab.evaluate(run, data=data, to=target, metrics=[*_SCORES[:4], "floors"])
    subject = f"{origin}-{target}"
    _print_row(run.name, subject, minutes, scores=scores, prefix=f"translation/{subject}/")


def _report_causal(lab: Lab, name: str, work: Work) -> None:
    run = lab.train(name, train=work.train, valid=work.valid, max_minutes=work.minutes)
    (data,) = work.scored
    subject = f"causal/{data.partition('=')[0]}"
    bits = lab.evaluate(run, data=data)[f"{subject}/bits_per_byte"]
    known, new = (_paths(spec)[0].read_bytes() for spec in (work.train[0], data))
    floor = 8 * (len(lzma.compress(known + new)) - len(lzma.compress(known))) / len(new)
    _print_row(name, subject, work.minutes, f"{bits:.3f} bits per byte; xz takes {floor:.3f}")


def _report_translation(lab: Lab, name: str, work: Work) -> None:
    flags = {"train": work.train, "valid": work.valid, "max_minutes": work.minutes}
    run = lab.train(name, task="translation", **flags)
    for data in work.scored:
        print_translation(lab, run, work.minutes, data)
    if name == "multi30k":
        source = _paths(work.scored[0])[0]
        written = xlm.load(run).translate(lines_of(source), to="de")
        bleu = published_bleu(written, lines_of(source.with_suffix(".tok.de")))
        _print_row(name, "lower-cased and tokenized", work.minutes, f"{bleu:.2f}")


def _report_rival(lab: Lab, name: str, work: Work, program: Path) -> None:
    """Try each rate for a quarter of the time, then give the best one all of it."""
    eole = Eole(program, lab.runs / f"{name}-eole", _paths(work.train[0]), work.rival_types)

    def measure(rate: float, steps: int, data: str, split: str) -> tuple[float, float]:
        minutes = eole.train(f"{rate}-{steps}", rate, steps) / 60
        scores = eole.scores(f"{rate}-{steps}", *_paths(data))
        _print_row(name, f"eole at {rate}, {split}", f"{minutes:.1f}", scores=scores)
        return float(scores["chrf"]), minutes

    steps = eole.steps_in(work.minutes / 4)
    tried = {rate: measure(rate, steps, work.valid[0], "trial") for rate in RATES}
    speed = steps / min(minutes for _, minutes in tried.values())  # any doubt favours the rival
    best = max(tried, key=tried.__getitem__)
    measure(best, round(speed * work.minutes), work.scored[0], "whole time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="with multi30k/, mafand/ and americasnlp/")
    parser.add_argument("--eole", type=Path, help="the rival's program: see benchmarks/rival.py")
    options, lab, works = choose_rows(parser, _works)
    print_header()
    for name, work in works.items():
        if name == "czech":
            _report_causal(lab, name, work)
        else:
            _report_translation(lab, name, work)
        if options.eole and work.rival_types:
            _report_rival(lab, name, work, options.eole)


if __name__ == "__main__":
    main()

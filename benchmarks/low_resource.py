"""Small, hard corpora with no flag but the data and the budget, each score beside a dictionary's.

    python -m benchmarks.low_resource DATA --runs runs/low-resource [--thot thot-env/bin/python]

It needs the `bench` extra, two idle cores and about four hours; eole adds 75 minutes. --only picks
rows. Finished runs and translations are kept and not repeated, so a test set is translated once.
No default is tuned on Wixarika (hch), Balinese (ban) or Batak (btk).
"""

import argparse
import csv
import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import xlm
from benchmarks.dictionary import Dictionary
from benchmarks.lab import Lab, choose_rows
from benchmarks.recipe import published_bleu
from benchmarks.rival import RATES, Eole, lines_of
from xlm.metrics.translation import translation_scores

_AMERICAS = {"aym": "aymara", "bzd": "bribri", "tar": "raramuri", "hch": "wixarika"}
_SCORES = ("chrf", "chrf++", "bleu", "length_ratio", "chrf_copy", "chrf_wrong_source")
_WITH_THOT = ("hch", "ban", "btk")
_EOLE_TYPES = {"multi30k-3000": 2000, "mafand": 4000}  # the size of its vocabulary

Translate = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class Work:
    """Data is named as for --train."""

    minutes: int
    train: str
    valid: str | None
    scored: dict[str, str]  # by the name of the split
    lower_cased: bool = False  # whether the published scores ignore case


def _works(lab: Lab) -> dict[str, Work]:
    works = {}
    for code, name in _AMERICAS.items():
        folder = f"americasnlp/{name}-spanish"
        train, dev, test = (lab.pair(folder, s, "es", code) for s in ("train", "dev", "test"))
        works[code] = Work(15, train, dev, {"dev": dev, "test": test})
    for code in ("bam", "ban", "fur"):
        train, test = (lab.pair("nllb-seed", split, "eng", code) for split in ("train", "test"))
        works[code] = Work(15, train, None, {"test": test})
    for code in ("mad", "btk", "rej"):
        stem = f"ind,{code}={lab.data}/nusawrites/kalimat-mt-{code}"
        scored = {"test": f"{stem}.test.csv"}
        works[code] = Work(15, f"{stem}.train.csv", f"{stem}.valid.csv", scored, lower_cased=True)

    train, dev, test = (lab.pair("mafand", s, "en", "yor") for s in ("train", "dev", "test"))
    works["mafand"] = Work(30, train, dev, {"test": test})
    val = lab.multi30k("val", "en", "de")
    test = lab.multi30k("test_2016_flickr", "en", "de")
    first = lab.multi30k("train", "en", "de", lines=3000)
    works["multi30k-3000"] = Work(10, first, val, {"val": val, "test": test})
    works["multi30k"] = Work(30, lab.multi30k("train", "en", "de"), val, {"test": test})
    return works


def _paths(data: str) -> list[Path]:
    return [*map(Path, data.partition("=")[2].split(","))]


def _sides(data: str) -> tuple[list[str], list[str]]:
    """Return the sources and the targets, of two aligned files or of a table of NusaWrites."""
    paths = _paths(data)
    if len(paths) == 2:
        return lines_of(paths[0]), lines_of(paths[1])
    with paths[0].open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["ind_text"] for row in rows], [row["tgt_text"] for row in rows]


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _report(lab: Lab, name: str, work: Work, system: str, load: Callable[[], Translate]) -> None:
    """Print a system's scores on each split. It is loaded only for one that it has yet to write."""
    translate = None
    for split, data in work.scored.items():
        sources, references = _sides(data)
        kept = lab.runs / f"{name}.{split}.{system.replace(' ', '-')}.json"
        if not kept.exists():
            translate = translate or load()
            kept.write_text(json.dumps(translate(sources), ensure_ascii=False, indent=0), "utf-8")
        texts = [sources, json.loads(kept.read_bytes()), references]
        if work.lower_cased:
            texts = [[text.lower() for text in side] for side in texts]
        scores = translation_scores(*texts, wanted=())
        _print_row(name, split, system, *(f"{scores[score]:.2f}" for score in _SCORES))
        if name == "multi30k":
            tokenised = lines_of(_paths(data)[0].with_suffix(".tok.de"))
            bleu = published_bleu(texts[1], tokenised)
            _print_row(name, f"{split}, lower-cased and tokenized", system, "", "", f"{bleu:.2f}")


def _report_xlm(lab: Lab, name: str, work: Work) -> None:
    flags = {"train": work.train, "max_minutes": work.minutes}
    if work.valid:
        flags["valid"] = work.valid
    run = lab.train(name, task="translation", **flags)
    origin, target = work.train.partition("=")[0].split(",")

    def whole() -> Translate:
        return lambda sources: xlm.load(run).translate(sources, lang=origin, to=target)

    def lexicon() -> Translate:
        word_for_word = xlm.load(run).tasks["translation"].lexicon(origin, target).word_for_word
        return lambda sources: [word_for_word(source) for source in sources]

    def dictionary() -> Translate:
        translate = Dictionary(*_sides(work.train)).translate
        return lambda sources: [translate(source) for source in sources]

    _report(lab, name, work, "xlm", whole)
    _report(lab, name, work, "its lexicon", lexicon)
    _report(lab, name, work, "dictionary", dictionary)


def _report_thot(lab: Lab, name: str, work: Work, python: Path) -> None:
    def on_lines(texts: Sequence[str]) -> str:
        return "".join(" ".join(text.split()) + "\n" for text in texts)

    def load() -> Translate:
        folder = lab.runs / f"{name}-thot"
        folder.mkdir(exist_ok=True)
        files = [folder / "sources.txt", folder / "targets.txt"]
        for path, texts in zip(files, _sides(work.train), strict=True):
            path.write_text(on_lines(texts), "utf-8")
        # It trains whenever it is called, so it gets the sources of all splits at once.
        sources = [source for data in work.scored.values() for source in _sides(data)[0]]
        script = Path(__file__).with_name("phrase_based.py")
        command = [python, "-X", "utf8", script, *files, folder]
        written = subprocess.check_output(command, input=on_lines(sources), encoding="utf-8")
        outputs = dict(zip(sources, written.removesuffix("\n").split("\n"), strict=True))
        return lambda sources: [outputs[source] for source in sources]

    _report(lab, name, work, "Thot", load)


def _report_eole(lab: Lab, name: str, work: Work, program: Path) -> None:
    """Try each rate for a quarter of the time, then give the best one all of it."""
    assert work.valid
    eole = Eole(program, lab.runs / f"{name}-eole", _paths(work.train), _EOLE_TYPES[name])

    def measure(rate: float, steps: int, data: str, split: str) -> tuple[float, float]:
        minutes = eole.train(f"{rate}-{steps}", rate, steps) / 60
        scores = eole.scores(f"{rate}-{steps}", *_paths(data))
        system = f"eole at {rate}, {minutes:.1f} minutes"
        _print_row(name, split, system, *(f"{scores[score]:.2f}" for score in _SCORES))
        return float(scores["chrf"]), minutes

    steps = eole.steps_in(work.minutes / 4)
    tried = {rate: measure(rate, steps, work.valid, "trial") for rate in RATES}
    speed = steps / min(minutes for _, minutes in tried.values())  # any doubt favours the rival
    best = max(tried, key=tried.__getitem__)
    split, data = next(iter(work.scored.items()))
    measure(best, round(speed * work.minutes), data, split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with the corpora of docs/results.md")
    parser.add_argument(
        "--thot", type=Path, help="a rival's Python: see benchmarks/phrase_based.py"
    )
    parser.add_argument("--eole", type=Path, help="a rival's program: see benchmarks/rival.py")
    options, lab, works = choose_rows(parser, _works)
    _print_row("Row", "Scored", "System", *_SCORES)
    print("|---" * (3 + len(_SCORES)) + "|")
    for name, work in works.items():
        _report_xlm(lab, name, work)
        if options.thot and name in _WITH_THOT:
            _report_thot(lab, name, work, options.thot)
        if options.eole and name in _EOLE_TYPES:
            _report_eole(lab, name, work, options.eole)


if __name__ == "__main__":
    main()

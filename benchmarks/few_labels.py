"""What pretraining gives a classifier, beside no pretraining and character n-grams.

    python -m benchmarks.few_labels DATA --runs runs/few-labels

It needs the `bench`, `hub` and `scores` extras and two idle cores. --only picks rows. Finished runs
are kept and not repeated. No default is tuned on Rejang, or with Madurese sentiment labels.
"""

import argparse
import csv
import functools
import json
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from sklearn.metrics import f1_score

import xlm
from benchmarks import encoder, prompted
from benchmarks.command import row
from benchmarks.lab import Lab, choose_rows
from xlm.tasks.mixing import log_shares

_PRETRAINING_MINUTES = 15
_SPARQL_MINUTES = 20
_SEEDS = (1, 2, 3)
_FEW = 200  # labels

Row = dict[str, str]


def _read(lab: Lab, name: str, split: str) -> list[Row]:
    with (lab.data / f"nusawrites/{name}.{split}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _write(lab: Lab, name: str, lines: Iterable[str]) -> Path:
    path = lab.runs / name
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _indonesian(lab: Lab) -> dict[str, str]:
    """Return the Indonesian side of each Madurese sentence, by its id."""
    splits = [_read(lab, "kalimat-mt-mad", split) for split in ("train", "valid", "test")]
    return {pair["id"]: pair["ind_text"] for split in splits for pair in split}


# Pretraining


def _unscored(lab: Lab, rows: Sequence[Row]) -> list[Row]:
    """Leave out the rows that have a sentence of sentiment's validation or test set."""
    indonesian = _indonesian(lab)
    scored = set()
    for split in ("valid", "test"):
        for labelled in _read(lab, "kalimat-senti-mad", split):
            known_as = (labelled["id"], labelled["text"], indonesian[labelled["id"]])
            scored.update(map(_one_line, known_as))
    return [each for each in rows if scored.isdisjoint(map(_one_line, each.values()))]


def _pretrained(lab: Lab, language: str, with_pairs: bool = False) -> Path:
    pairs = _read(lab, f"kalimat-mt-{language}", "train")
    texts = [paragraph["text"] for paragraph in _read(lab, f"alinea-topic-{language}", "train")]
    if language == "mad":
        pairs = _unscored(lab, pairs)
        paired = {pair["id"] for pair in pairs}
        sentences = _unscored(lab, _read(lab, "kalimat-senti-mad", "train"))
        texts += [sentence["text"] for sentence in sentences if sentence["id"] not in paired]
    if not with_pairs:
        texts += [pair["tgt_text"] for pair in pairs]

    name = f"ind-{language}" if with_pairs else language
    train = [f"{language}={_write(lab, f'{name}.txt', map(_one_line, texts))}"]
    if with_pairs:
        lines = [f"{_one_line(pair['ind_text'])}\t{_one_line(pair['tgt_text'])}" for pair in pairs]
        train.append(f"ind,{language}={_write(lab, f'{name}.tsv', lines)}")
    task = "masked+translation" if with_pairs else "masked"
    return lab.train(name, task=task, train=train, max_minutes=_PRETRAINING_MINUTES)


# Classifying


def _table(lab: Lab, name: str, language: str, rows: Sequence[Row]) -> str:
    lines = [json.dumps({"text": each["text"], "label": each["label"]}) for each in rows]
    return f"{language}={_write(lab, f'{name}.jsonl', lines)}"


def _classify(
    lab: Lab, name: str, data: str, labels: int | None = None, in_indonesian: bool = False
) -> None:
    language = data.rpartition("-")[2]
    train, valid, test = (_read(lab, data, split) for split in ("train", "valid", "test"))
    labelled_in = language
    if in_indonesian:
        labelled_in = "ind"
        indonesian = _indonesian(lab)
        train = [each | {"text": indonesian[each["id"]]} for each in train]
        valid = [each | {"text": indonesian[each["id"]]} for each in valid]
    starts = {"pretrained": {"init": _pretrained(lab, language, in_indonesian)}, "new": {}}

    scores: dict[str, list[float]] = {}
    for seed in _SEEDS:
        rows = random.Random(seed).sample(train, labels) if labels else train
        flags = {
            "train": _table(lab, f"{name}-{seed}.train", labelled_in, rows),
            "valid": _table(lab, f"{name}.valid", labelled_in, valid),
        }
        for start, init in starts.items():
            run = lab.train(f"{name}-{start}-{seed}", task="classify", seed=seed, **flags, **init)
            found = lab.evaluate(run, data=_table(lab, f"{name}.test", language, test))
            whole = found[f"classify/{language}/macro_f1"]
            scores.setdefault(start, []).append(whole)
            alone = found.get(f"classify/{language}/f1_network", whole)
            scores.setdefault(f"{start} network", []).append(alone)
        scores.setdefault("floor", []).append(found[f"classify/{language}/f1_ngrams"])
        scores.setdefault("balanced", []).append(_balanced_floor(run, test))
    cells = []
    for values in scores.values():
        cells.append(f"{100 * statistics.fmean(values):.1f} ± {100 * statistics.stdev(values):.1f}")
    row(name, f"{len(rows):,}", *cells)


def _balanced_floor(run: Path, test: Sequence[Row]) -> float:
    """The n-grams with all labels taken for equally common, which a macro-F1 rewards."""
    task = xlm.load(run).tasks["classify"]
    model = task.ngram_model
    logits = model.logits([each["text"] for each in test]) - log_shares(model.label_rows)
    predicted = [task.labels[index] for index in logits.argmax(1).tolist()]
    return f1_score([each["label"] for each in test], predicted, average="macro")


def _rows(_: Lab) -> dict[str, Callable[[Lab, str], None]]:
    topics = functools.partial(_classify, data="alinea-topic-mad")
    sentiment = functools.partial(_classify, data="kalimat-senti-mad")
    return {
        "topics-mad-few": functools.partial(topics, labels=_FEW),
        "sentiment-mad-few": functools.partial(sentiment, labels=_FEW),
        "topics-mad": topics,
        "sentiment-mad": sentiment,
        "topics-rej": functools.partial(_classify, data="alinea-topic-rej"),
        "sentiment-ind-to-mad": functools.partial(sentiment, in_indonesian=True),
        "names-yor-own": encoder.names_from_own_model,
        "sparql-masked": lambda lab, name: prompted.sparql(lab, _SPARQL_MINUTES, [name]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with the corpora of docs/results.md")
    _, lab, rows = choose_rows(parser, _rows)
    header = ["Macro-F1", "Labels", "Pretrained", "Its network", "New", "Its network", "N-grams"]
    row(*header, "Balanced n-grams")
    print("|---" * (len(header) + 1) + "|")
    for name, measure in rows.items():
        measure(lab, name)


if __name__ == "__main__":
    main()

"""An encoder at work: tagging, word alignment, mining and minimal pairs, each beside a floor.

    python -m benchmarks.encoder DATA --runs runs/encoder

It needs the `bench` and `hub` extras, two idle cores and about four hours. --only picks rows, and
finished runs are not repeated. --side-by-side halves the time, by giving each row one core.
"""

import argparse
import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import xlm
from benchmarks.lab import Lab, choose_rows, run_rows, run_xlm
from benchmarks.rival import lines_of
from xlm.align.gold import Gold
from xlm.data.formats import ReadOptions
from xlm.tag.data import open_tagged
from xlm.tag.spans import spans_in

_XLMR, _MBERT = "FacebookAI/xlm-roberta-base", "google-bert/bert-base-multilingual-cased"
_MINED_FROM, _UNPAIRED = 19_000, 5000  # Multi30k's lines that the model learns, and those after


def _report(row: str, metric: str, score: float, floor: str) -> None:
    print(f"| {row} | {metric} | {100 * score:.1f} | {floor} |", flush=True)


def _commonest_tags(train: Path, test: Path) -> dict[str, float]:
    """Score a lookup of each word's commonest tag in training, or else the commonest of all."""
    known, scored = ([*open_tagged(path, ReadOptions()).sentences()] for path in (train, test))
    counts, n = defaultdict(Counter), Counter()
    for sentence in known:
        for word, tag in zip(sentence.words, sentence.tags, strict=True):
            counts[word][tag] += 1
            counts[None][tag] += 1
    for sentence in scored:
        tags = [(counts[word] or counts[None]).most_common(1)[0][0] for word in sentence.words]
        found, wanted = {*spans_in(tags)}, {*spans_in(sentence.tags)}
        n.update(hits=len(found & wanted), spans=len(found) + len(wanted), words=len(tags))
        n.update(correct=sum(map(str.__eq__, tags, sentence.tags)))
    return {"f1": 2 * n["hits"] / max(1, n["spans"]), "accuracy": n["correct"] / n["words"]}


def _names(lab: Lab, row: str, language: str, **flags: Any) -> None:
    train, dev, test = (
        lab.data / f"masakhaner/{language}/{s}.txt" for s in ("train", "dev", "test")
    )
    run = lab.train(
        row, task="tag", train=f"{language}={train}", valid=f"{language}={dev}", **flags
    )
    score = lab.evaluate(run, data=f"{language}={test}")[f"tag/{language}/f1"]
    _report(row, "F1", score, f"lookup {100 * _commonest_tags(train, test)['f1']:.1f}")


def _names_after_pretraining(
    lab: Lab, row: str, tagging: dict[str, Any], **pretraining: Any
) -> None:
    texts = [f"yor={lab.data / name}" for name in ("yoruba-news/news.yor", "mafand/train.yor")]
    base = lab.train(f"{row}-base", task="masked", train=texts, max_minutes=30, **pretraining)
    _names(lab, row, "yor", init=base, **tagging)


def _parts_of_speech(lab: Lab, row: str, **flags: Any) -> None:
    train, test = lab.data / "ud/en_ewt-ud-train.part.conllu", lab.data / "ud/te_mtg-ud-test.conllu"
    run = lab.train(row, task="tag", train=train, max_epoch=3, **flags)
    score = lab.evaluate(run, data=test)["tag/te/accuracy"]
    _report(row, "accuracy", score, f"lookup {100 * _commonest_tags(train, test)['accuracy']:.1f}")


def _align(lab: Lab, row: str, model: Path | str, languages: str) -> None:
    stem = lab.data / "alignment" / languages.replace(",", "")
    flags = {"data": f"{languages}={stem}.src-tgt", "gold": f"{stem}.gold", "json": True}
    scores = json.loads(run_xlm("align", model, **flags))
    name = f"align/{languages.replace(',', '-')}/aer"
    _report(
        f"{row}, {languages}",
        "AER",
        scores[name],
        f"diagonal {100 * scores[f'{name}_diagonal']:.1f}",
    )


def _published_alignment(lab: Lab, row: str) -> None:
    for languages in ("en,fr", "ro,en", "zh,en"):
        _align(lab, row, _MBERT, languages)


def _own_alignment(lab: Lab, row: str) -> None:
    train = lab.pair("alignment", "hansards.train", "en", "fr")
    _align(lab, row, lab.train(row, task="translation", train=train, max_minutes=20), "en,fr")
    known = [lines_of(lab.data / f"alignment/hansards.train.{name}") for name in ("en", "fr")]
    test = [line.split("|||") for line in lines_of(lab.data / "alignment/enfr.src-tgt")]
    sizes = [(len(a.split()), len(b.split())) for a, b in test]
    gold = Gold(lab.data / "alignment/enfr.gold", sizes, None)
    forward, reverse = eflomal_links(lab.runs, [*zip(*known, strict=True), *test])
    both = [sorted(a & b) for a, b in zip(forward, reverse, strict=True)]
    for name, links in (("forward", forward), ("reverse", reverse), ("intersected", both)):
        _report(f"eflomal, {name}", "AER", gold.scores(links[-len(test) :])["aer"], "")


def eflomal_links(folder: Path, pairs: list[Any]) -> list[list[set[tuple[int, ...]]]]:
    """Return both directions' links. eflomal learns from the very pairs that it aligns."""
    import eflomal

    paths = [folder / f"eflomal.{name}" for name in ("forward", "reverse")]
    eflomal.Aligner().align(*zip(*pairs, strict=True), *map(str, paths))
    return [
        [{tuple(map(int, link.split("-"))) for link in line.split()} for line in lines]
        for lines in (path.read_text().splitlines() for path in paths)
    ]


def _mining(lab: Lab, row: str) -> None:
    train = lab.multi30k("train", "en", "de", lines=_MINED_FROM)
    run = lab.train(row, task="translation", train=train, max_minutes=10)
    hidden, texts = [], {}
    for side, name in enumerate(("en", "de")):
        hidden.append(
            [line.strip() for line in lines_of(lab.data / f"multi30k/test_2016_flickr.{name}")]
        )
        unpaired = lines_of(lab.data / f"multi30k/train.{name}")[_MINED_FROM + side * _UNPAIRED :]
        texts[name] = hidden[side] + unpaired[:_UNPAIRED]
        random.Random(side).shuffle(texts[name])
    found = {(pair.source, pair.target) for pair in xlm.load(run).mine(*texts.values())}
    wanted = {*zip(*hidden, strict=True)}
    _report(row, "F1", 2 * len(found & wanted) / (len(found) + len(wanted)), "chance 0.0")


@torch.no_grad()
def _minimal_pairs(lab: Lab, row: str) -> None:
    import transformers

    name, path = "openai-community/gpt2", lab.data / "blimp/blimp.sample.jsonl"
    texts = [json.loads(line)[f"sentence_{k}"] for line in lines_of(path) for k in ("good", "bad")]
    ours = torch.tensor([score.log_probability for score in xlm.load(name).score(texts)])
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(name), torch.zeros(len(texts))
    rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts).input_ids]
    lengths = torch.tensor(list(map(len, rows)))
    for some in (s for n in lengths.unique() for s in (lengths == n).nonzero()[:, 0].split(32)):
        ids = torch.tensor([rows[index] for index in some])
        theirs[some] = (
            model(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None]).sum((1, 2))
        )
    right, expected = (scores[::2] > scores[1::2] for scores in (ours, theirs))
    agreement = f"chance 50; {(right == expected).sum()} of {len(right)} decided as by transformers"
    _report(row, "accuracy", float(right.float().mean()), agreement)


def _rows(precision: str) -> dict[str, Callable[[Lab, str], None]]:
    published = {"init": _XLMR, "precision": precision}
    trimmed = published | {"trim_vocab": True}
    return {
        "names-hau": partial(_names, language="hau", **trimmed, max_minutes=30),
        "names-yor": partial(_names, language="yor", **trimmed, max_minutes=30),
        "names-yor-adapted": partial(
            _names_after_pretraining, tagging={"max_minutes": 30, "precision": precision},
            **trimmed, trim_keep="alphabet", strip_accents=True, extend_vocab=300, batch_tokens=512,
        ),
        "names-yor-own": partial(_names_after_pretraining, tagging={"max_minutes": 5}),
        "pos-te": partial(_parts_of_speech, **published, freeze="embeddings"),
        "align-mbert": _published_alignment,
        "align-own": _own_alignment,
        "mine": _mining,
        "blimp": _minimal_pairs,
    }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="see docs/tagging.md and docs/alignment.md")
    parser.add_argument("--side-by-side", action="store_true", help="two rows, on a core each")
    parser.add_argument("--precision", default="auto", help="for fine-tuning XLM-R")
    options, lab, rows = choose_rows(parser, lambda _: _rows(parser.parse_args().precision))
    print("| Row | Metric | Percent | Floor |\n|---|---|---|---|")
    run_rows(lambda name: rows[name](lab, name), rows, options.side_by_side)


if __name__ == "__main__":
    main()

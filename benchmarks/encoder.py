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

_XLMR = "FacebookAI/xlm-roberta-base"
_MBERT = "google-bert/bert-base-multilingual-cased"
_MINED_FROM = 19_000  # Multi30k's lines that the model learns
_UNPAIRED = 5000  # of each language, from the lines after those


def _report(row: str, metric: str, score: float, floor: str) -> None:
    print(f"| {row} | {metric} | {100 * score:.1f} | {floor} |", flush=True)


def _commonest_tags(train: Path, test: Path) -> dict[str, float]:
    """Score a lookup of each word's commonest tag in training, or else the commonest of all."""
    by_word = defaultdict(Counter)
    overall = Counter()
    for sentence in open_tagged(train, ReadOptions()).sentences():
        for word, tag in zip(sentence.words, sentence.tags, strict=True):
            by_word[word][tag] += 1
            overall[tag] += 1

    totals = Counter()
    for sentence in open_tagged(test, ReadOptions()).sentences():
        tags = []
        for word, true_tag in zip(sentence.words, sentence.tags, strict=True):
            tag, _ = by_word.get(word, overall).most_common(1)[0]
            tags.append(tag)
            if tag == true_tag:
                totals["correct"] += 1
        guessed = set(spans_in(tags))
        wanted = set(spans_in(sentence.tags))
        totals.update(hits=len(guessed & wanted), spans=len(guessed) + len(wanted), words=len(tags))
    return {
        "f1": 2 * totals["hits"] / max(1, totals["spans"]),
        "accuracy": totals["correct"] / totals["words"],
    }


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


def names_from_own_model(lab: Lab, row: str) -> None:
    _names_after_pretraining(lab, row, tagging={"max_minutes": 5})


def _parts_of_speech(lab: Lab, row: str, **flags: Any) -> None:
    train = lab.data / "ud/en_ewt-ud-train.part.conllu"
    test = lab.data / "ud/te_mtg-ud-test.conllu"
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
    directions = []
    for path in paths:
        directions.append([_parse_links(line) for line in path.read_text().splitlines()])
    return directions


def _parse_links(line: str) -> set[tuple[int, ...]]:
    links = set()
    for link in line.split():
        source, target = link.split("-")
        links.add((int(source), int(target)))
    return links


def _mining(lab: Lab, row: str) -> None:
    train = lab.multi30k("train", "en", "de", lines=_MINED_FROM)
    run = lab.train(row, task="translation", train=train, max_minutes=10)
    hidden = []
    texts = {}
    for side, name in enumerate(("en", "de")):
        hidden.append(
            [line.strip() for line in lines_of(lab.data / f"multi30k/test_2016_flickr.{name}")]
        )
        unpaired = lines_of(lab.data / f"multi30k/train.{name}")[_MINED_FROM + side * _UNPAIRED :]
        texts[name] = hidden[side] + unpaired[:_UNPAIRED]
        random.Random(side).shuffle(texts[name])
    mined = {(pair.source, pair.target) for pair in xlm.load(run).mine(*texts.values())}
    wanted = {*zip(*hidden, strict=True)}
    _report(row, "F1", 2 * len(mined & wanted) / (len(mined) + len(wanted)), "chance 0.0")


@torch.no_grad()
def _minimal_pairs(lab: Lab, row: str) -> None:
    import transformers

    name = "openai-community/gpt2"
    texts = []
    for line in lines_of(lab.data / "blimp/blimp.sample.jsonl"):
        pair = json.loads(line)
        texts += [pair["sentence_good"], pair["sentence_bad"]]
    ours = torch.tensor([score.log_probability for score in xlm.load(name).score(texts)])

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts).input_ids]
    lengths = torch.tensor([len(ids) for ids in rows])
    theirs = torch.zeros(len(texts))
    for length in lengths.unique():  # rows of one length need no padding
        for indices in (lengths == length).nonzero()[:, 0].split(32):
            ids = torch.tensor([rows[index] for index in indices])
            log_probabilities = model(ids[:, :-1]).logits.log_softmax(2)
            theirs[indices] = log_probabilities.gather(2, ids[:, 1:, None]).sum((1, 2))

    right = ours[::2] > ours[1::2]
    expected = theirs[::2] > theirs[1::2]
    agreement = f"chance 50; {(right == expected).sum()} of {len(right)} decided as by transformers"
    _report(row, "accuracy", float(right.float().mean()), agreement)


def _rows(precision: str) -> dict[str, Callable[[Lab, str], None]]:
    published = {"init": _XLMR, "precision": precision}
    trimmed = published | {"trim_vocab": True}
    return {
        "names-hau": partial(_names, language="hau", **trimmed, max_minutes=30),
        "names-yor": partial(_names, language="yor", **trimmed, strip_accents=True, max_minutes=30),
        "names-yor-adapted": partial(
            _names_after_pretraining,
            tagging={"max_minutes": 30, "precision": precision},
            **trimmed,
            trim_keep="alphabet",
            strip_accents=True,
            extend_vocab=300,
            batch_tokens=512,
            valid_share=1,
        ),
        "names-yor-own": names_from_own_model,
        "pos-te": partial(_parts_of_speech, **published, freeze="embeddings"),
        "align-mbert": _published_alignment,
        "align-own": _own_alignment,
        "mine": _mining,
        "blimp": _minimal_pairs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="see docs/results.md")
    parser.add_argument("--side-by-side", action="store_true", help="two rows, on a core each")
    parser.add_argument("--precision", default="auto", help="for fine-tuning XLM-R")
    options, lab, rows = choose_rows(parser, lambda _: _rows(parser.parse_args().precision))
    print("| Row | Metric | Percent | Floor |\n|---|---|---|---|")
    run_rows(lambda name: rows[name](lab, name), rows, options.side_by_side)


if __name__ == "__main__":
    main()

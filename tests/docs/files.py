"""Small synthetic files and models, under the names that the manual's examples use."""

import gzip

from tests.support import jsonl, write
from xlm.sample import sample_labelled, sample_pairs, sample_tagged
from xlm.tables.sample import sample_tables

# For each published model that the manual names: its family in tests/huggingface/published.py,
# and the settings that the examples need, such as enough layers for `--freeze embeddings 4`.
STAND_INS = {
    "distilbert/distilgpt2": ("gpt2", {"n_positions": 1024}),
    "openai-community/gpt2": ("gpt2", {}),
    "FacebookAI/xlm-roberta-base": ("xlm-roberta", {"num_hidden_layers": 5}),
    "google-bert/bert-base-multilingual-cased": ("bert", {}),
    "google-bert/bert-base-uncased": ("bert", {}),
    "dslim/bert-base-NER": (
        "bert",
        {"head": "ForTokenClassification", "id2label": {0: "O", 1: "B-PER", 2: "I-PER"}},
    ),
}

TRAIN = sample_pairs(("en", "de"), 200, seed=1)
VALID = sample_pairs(("en", "de"), 6, seed=2)
TEST = sample_pairs(("en", "de"), 6, seed=3)
UNRELATED = sample_pairs(("en", "de"), 200, seed=4)


def write_files(folder):
    _write_text(folder)
    _write_pairs(folder)
    _write_labelled(folder)
    _write_records(folder)
    _write_tables(folder)


def _write_lines(path, lines):
    write(path, "".join(f"{line}\n" for line in lines))


def _write_rows(path, rows, delimiter="\t"):
    _write_lines(path, [delimiter.join(row) for row in rows])


def _write_text(folder):
    english = [source for source, _ in TRAIN]
    german = [target for _, target in UNRELATED]
    for name in ("corpus", "english", "plays", "reviews", "titles", "wiki"):
        _write_lines(folder / f"{name}.txt", english)
    for name in ("news.en", "wiki.en"):
        _write_lines(folder / name, english)
    # German stands in for every other language.
    for name in ("german.txt", "news.txt", "news.de", "wiki.de", "wiki.ne"):
        _write_lines(folder / name, german)
    write(folder / "wiki.txt.gz", gzip.compress("\n".join(german).encode()))
    write(folder / "film.srt", "1\n00:00:01,000 --> 00:00:02,000\nThe dog sleeps.\n")
    write(folder / "terms.tsv", "dog\tRüde\n")
    for name in ("sentences.txt", "test.txt"):
        _write_lines(folder / name, [source for source, _ in TEST])


def _write_pairs(folder):
    aligned = [
        ("train.en", "train.de", TRAIN),
        ("val.en", "val.de", VALID),
        ("test.en", "test.de", TEST),
        ("test_2016_flickr.en", "test_2016_flickr.de", TEST),
        ("train.es", "train.bzd", TRAIN),
        ("dev.es", "dev.bzd", VALID),
        ("mafand/train.en", "mafand/train.yor", TRAIN),
        ("mafand/dev.en", "mafand/dev.yor", VALID),
        ("mafand/test.en", "mafand/test.yor", TEST),
    ]
    for source_name, target_name, pairs in aligned:
        _write_lines(folder / source_name, [source for source, _ in pairs])
        _write_lines(folder / target_name, [target for _, target in pairs])
    _write_rows(folder / "pairs.tsv", TRAIN)
    _write_rows(folder / "test.tsv", TEST)
    _write_rows(folder / "written.tsv", UNRELATED)
    _write_rows(folder / "words.tsv", [("dog", "Hund"), ("woman", "Frau"), ("book", "Buch")])
    _write_lines(folder / "test.gold", ["0-0 1p1"] * len(TEST))

    minimal_pairs = []
    for source, _ in TEST:
        backwards = " ".join(reversed(source.split()))
        minimal_pairs.append({"sentence_good": source, "sentence_bad": backwards})
    jsonl(folder / "blimp.jsonl", minimal_pairs)


def _write_labelled(folder):
    tables = [("train", "en"), ("valid", "en"), ("valid", "de"), ("test", "de"), ("test", "fr")]
    for seed, (split, language) in enumerate(tables):
        rows = sample_labelled(language, 60 if split == "train" else 10, seed)
        _write_rows(folder / f"{split}.{language}.tsv", [("text", "label"), *rows])

    for seed, split in enumerate(["train", "dev", "test"]):
        rows = []
        for sentence in sample_tagged(60 if split == "train" else 10, seed):
            rows += [*sentence, ()]
        _write_rows(folder / f"{split}.conll", rows, delimiter=" ")


def _write_records(folder):
    for name, pairs in (("train", TRAIN), ("test", TEST)):
        records = [{"data": {"name": source}, "text": target} for source, target in pairs]
        jsonl(folder / f"{name}.jsonl", records)
    jsonl(folder / "dishes.jsonl", [{"ingredients": a.split(), "dish": b} for a, b in TRAIN])
    jsonl(folder / "dialogues.jsonl", [{"dialogue": [a], "reply": b} for a, b in TRAIN])
    jsonl(folder / "summaries.jsonl", [{"document": a, "summary": b} for a, b in TRAIN])
    questions = [{"document": a, "question": "In German?", "answer": b} for a, b in TRAIN]
    jsonl(folder / "questions.jsonl", questions)


def _write_tables(folder):
    jsonl(folder / "tables.jsonl", sample_tables(60, seed=1))
    jsonl(folder / "test-tables.jsonl", sample_tables(4, seed=2))
    cities = [("Oslo", "717710"), ("Lyon", "522250"), ("Graz", "302749")]
    for name in ("cities.csv", "sheets/cities.csv"):
        _write_rows(folder / name, [("city", "people"), *cities], delimiter=",")
    _write_rows(folder / "unnamed.csv", [("city", "<mask>"), *cities], delimiter=",")

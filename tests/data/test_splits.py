"""What the names of files decide: their splits, their languages and a pair's direction."""

import json
from pathlib import Path

import pytest

import xlm
from tests.support import SPECK, options_of, write
from xlm.config import options_class
from xlm.data.formats import ReadOptions
from xlm.data.sources import find_sources
from xlm.data.splits import DEV, TEST, TRAIN, choose_files
from xlm.paths import find_files
from xlm.training.data import find_data


def folder(names):
    return [write(f"corpus/{name}", f"The text of {name}.\n") for name in names.split()]


def chosen(specs, split=TRAIN):
    names = []
    for spec in choose_files(specs, split).specs:
        names += [path.relative_to("corpus").as_posix() for path in find_files(spec)]
    return " ".join(names)


def write_pairs(english, german, pairs):
    write(english, "".join(f"{first}\n" for first, _ in pairs))
    write(german, "".join(f"{second}\n" for _, second in pairs))


def write_corpus(pairs):
    for split, rows in {"train": pairs[:120], "dev": pairs[120:150], "test": pairs[150:]}.items():
        write_pairs(f"corpus/{split}.en", f"corpus/{split}.de", rows)


@pytest.mark.parametrize(
    ("train", "dev", "test"),
    [
        ("train.de train.en", "dev.de dev.en", "test.de test.en"),
        ("train.en", "val.en", "test_2016_flickr.en"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train.tags.en", "IWSLT.dev2010.en", "IWSLT.tst2013.en"),
        ("europarl.en", "newsdev2016.en", "newstest2014.en"),
        ("wo_wtb-ud-train.conllu", "wo_wtb-ud-dev.conllu", "wo_wtb-ud-test.conllu"),
        ("train/a.txt", "validation/a.txt", "test/a.txt"),
        ("training/europarl.en", "dev/newstest2013.en", "test/newstest2014.en"),
        ("train-00000-of-00001.parquet", "validation-0-of-1.parquet", "test-0-of-1.parquet"),
        ("Training.txt", "Development.txt", "Evaluation.txt"),
        ("news_training_en.txt", "news_development_en.txt", "news_testing_en.txt"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("seed.en", "flores.dev.en", "flores.devtest.en"),
        ("TrainSet.csv.gz", "DevSet.csv.gz", "eval.csv.gz"),
    ],
)
def test_a_folder_gives_each_flag_its_own_split(train, dev, test):
    folder(f"{train} {dev} {test} README.md LICENSE SOURCE.md")
    by_shell = sorted(map(str, Path("corpus").iterdir()))
    for specs in (["corpus"], ["corpus/*"], ["corpus/**/*"], by_shell, by_shell[::-1]):
        for split, names in ((TRAIN, train), (DEV, dev), (TEST, test)):
            assert sorted(chosen(specs, split).split()) == names.split()


def test_words_that_only_contain_a_mark_are_text():
    names = "contest.txt development-news.txt devil.txt latest.txt testament.txt valley.txt"
    folder(names)
    assert chosen(["corpus"]) == names
    folder("train.txt")
    assert len(chosen(["corpus"]).split()) == 7


def test_what_else_lies_beside_the_splits():
    folder("train.tsv test.tsv all.tsv extra.tsv prepare.py stats.json")
    assert chosen(["corpus"]) == "extra.tsv train.tsv"


def test_programs_are_text_where_there_is_no_other():
    folder("model.py train.py notes.md")
    assert chosen(["corpus"]) == "model.py notes.md train.py"


def test_named_languages_and_several_patterns():
    files = folder("dev.en test.en train.en dev.de test.de train.de")
    choice = choose_files(["en,de=corpus/*.en,corpus/*.de"], TRAIN)
    assert choice.specs == [f"en,de={files[2]},{files[5]}"]
    assert choice.dev_specs == [f"en,de={files[0]},{files[3]}"]
    assert chosen(files) == "train.en train.de"


@pytest.mark.parametrize(
    "specs",
    [
        ["corpus/test.en"],
        ["corpus/test.*"],
        ["corpus/test.de", "corpus/test.en"],
        ["corpus/train.en", "corpus/dev.en"],
        ["corpus/dev.en", "corpus/other/train.en"],
        ["en=corpus/dev.en", "en=corpus/train.en"],
    ],
)
def test_files_that_are_named_on_purpose_are_trained_on(specs):
    folder("dev.en test.de test.en train.en other/train.en")
    assert choose_files(specs, TRAIN).specs == specs


@pytest.mark.parametrize("names", ["test.en test.de", "dev.txt test.txt"])
def test_a_folder_without_training_files_is_asked_about(names):
    folder(names)
    with pytest.raises(xlm.DataError, match=r"none is for training.*--train-on-all"):
        find_data(options_class()(train=("corpus",)))
    assert find_data(options_class()(train=("corpus",), train_on_all=True)).train


def test_that_question_does_not_lead_to_training_on_a_readme():
    folder("dev.txt test.txt README.md")
    with pytest.raises(xlm.DataError, match="Name the files to train on") as question:
        find_data(options_class()(train=("corpus",)))
    assert "README" not in str(question.value)
    assert "--train-on-all" not in str(question.value)
    assert find_data(options_class()(train=("corpus/dev.txt",))).train


def test_a_test_set_never_stands_in_for_a_dev_set():
    folder("train.txt test.txt")
    assert not find_data(options_class()(train=("corpus",))).valid
    with pytest.raises(xlm.DataError, match="none of these files is for validating"):
        choose_files(["corpus"], DEV)


def test_a_folder_is_scored_by_its_test_files(models, pairs):
    write_corpus(pairs)
    model = models["causal"]
    assert model.evaluate("corpus", metrics="loss") == model.evaluate(
        "corpus/test.*", metrics="loss"
    )


def test_a_run_trains_on_a_folders_training_files_and_validates_on_its_dev_files(pairs, caplog):
    write_corpus(pairs)
    caplog.set_level("INFO")
    trainer = xlm.Trainer(**SPECK, task="translation", train="corpus", max_update=2, stop_after=1)
    for corpus, stem in ((trainer.data.train, "train"), (trainer.data.valid, "dev")):
        assert [path.stem for path in corpus.sources[0].paths] == [stem, stem]
    assert "not trained on, by their names" in caplog.text
    trainer.fit()
    xlm.train(train="corpus", re_training="auto", device="cpu")
    assert "changed" not in caplog.text


# Directions


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ({"train": "train.*"}, 0.5),
        ({"train": ["train.de", "train.en"]}, 0.5),
        ({"train": "hub.jsonl"}, 0.5),
        ({"train": ["train.en", "train.de"]}, 0.3),
        ({"train": "de,en=train.de,train.en"}, 0.3),
        ({"train": "train.*", "directions": "en-de,de-en"}, 0.3),
    ],
)
def test_only_the_user_chooses_a_main_direction(pairs, flags, share):
    write_pairs("train.en", "train.de", pairs)
    records = [{"translation": {"de": german, "en": english}} for english, german in pairs]
    write("hub.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    assert options_of(**SPECK, task="translation", **flags).reverse_share == share


# Languages


def languages_of(names, pairs=True):
    return [source.languages for source in find_sources(folder(names), ReadOptions(), pairs=pairs)]


@pytest.mark.parametrize(
    ("names", "languages"),
    [
        ("eng_Latn.devtest yor_Latn.devtest", "eng_Latn yor_Latn"),
        ("ace_Arab.dev bem_Latn.dev", "ace_Arab bem_Latn"),
        ("dev.eng_Latn dev.yor_Latn", "eng_Latn yor_Latn"),
        ("en.txt de.txt", "en de"),
        ("es.train bzd.train", "es bzd"),
        ("train_en.txt train_pt-BR.txt", "en pt_BR"),
        ("en/train.txt de/train.txt", "en de"),
        ("English.txt yoruba.txt", "en yo"),
        ("src-train.txt tgt-train.txt", "src tgt"),
        ("eng-engwebp.txt bzd-bzd.txt", "eng bzd"),
    ],
)
def test_names_that_differ_in_a_language_are_a_pair(names, languages):
    assert languages_of(names) == [tuple(languages.split())]
    assert languages_of(names, pairs=False) == [(name,) for name in languages.split()]


@pytest.mark.parametrize(
    "names",
    [
        "it.txt",
        "pos.txt neg.txt",
        "part_aa part_ab",
        "AA/wiki_00 AB/wiki_00",
        "de-en.txt fr-en.txt",
        "i.txt ii.txt iii.txt iv.txt v.txt vi.txt",
        "eng-engwebp.txt eng-engkjv.txt",
    ],
)
def test_other_short_words_are_no_languages(names):
    assert languages_of(names) == [("und",)]


def test_tables_of_pairs_are_not_one_language():
    tables = [write(name, "Go.\tGeh.\n") for name in ("deu.txt", "fra.txt")]
    assert find_sources(tables, ReadOptions())[0].languages == ("src", "tgt")


def test_texts_of_other_lengths_beside_pairs_stay_plain(corpus):
    texts = [write("en.txt", "Go.\nStay.\n"), write("de.txt", "Geh.\n")]
    sources = find_sources([corpus, *texts], ReadOptions(), pairs=True)
    assert [source.languages for source in sources] == [("en", "de"), ("en",), ("de",)]


def test_flores_validates_a_run_with_other_codes(corpus):
    valid = folder("deu_Latn.dev eng_Latn.dev")
    sources = find_data(options_class()(task="translation", train=(corpus,), valid=tuple(valid)))
    assert sources.valid[0].languages == ("de", "en")


def test_flores_scores_a_translator_with_other_codes(models, pairs):
    write_pairs("eng_Latn.devtest", "deu_Latn.devtest", pairs[:20])
    scores = models["translation"].evaluate("*.devtest", metrics="loss")
    assert "translation/en-de/loss" in scores

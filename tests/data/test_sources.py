import os
from pathlib import Path

import pytest

import xlm
from tests.support import read_rows, write
from xlm.data.formats import ReadOptions
from xlm.data.sources import absolute, find_sources
from xlm.paths import find_files


def found(*specs, pairs=True):
    sources = find_sources(specs, ReadOptions(), pairs=pairs)
    return [(s.languages, s.kind, [str(path) for path in s.paths]) for s in sources]


@pytest.fixture(autouse=True)
def files(_own_folder):
    for name in ("a.txt", "train.en", "train.de", "wiki/1.txt", "wiki/2.txt", "wiki/.hidden"):
        write(name, "Some text.\n")
    for name in ("pairs.tsv", "deu.txt"):
        write(name, "Go.\tGeh.\n")


def test_the_ways_to_name_data():
    wiki = ["wiki/1.txt", "wiki/2.txt"]
    assert found("a.txt") == [(("und",), "text", ["a.txt"])]
    assert found("pt-BR=a.txt") == [(("pt_BR",), "text", ["a.txt"])]
    assert found("en=wiki/*.txt") == found("en=wiki") == [(("en",), "text", wiki)]
    assert found("pairs.tsv") == [(("src", "tgt"), "table", ["pairs.tsv"])]
    assert found("en,de=deu.txt") == [(("en", "de"), "table", ["deu.txt"])]
    aligned = [(("en", "de"), "aligned", ["train.en", "train.de"])]
    assert found("en,de=train.en,train.de") == found("train.en", "train.de") == aligned


def test_files_pair_up_only_where_the_task_needs_pairs():
    assert [kind for _, kind, _ in found("train.en", "train.de", pairs=False)] == ["text"] * 2
    write("sheet.txt", "Go.;Geh.\n")
    assert found("sheet.txt")[0][1] == "table"
    assert found("sheet.txt", pairs=False)[0][1] == "text"


def test_a_table_is_known_by_its_content():
    assert found("deu.txt", pairs=False)[0][:2] == (("src", "tgt"), "table")
    assert read_rows("en=deu.txt", columns=("1",), pairs=False) == [("Go.",)]
    assert read_rows("en=" + write("stdin", '{"id": 1, "text": "Go."}\n')) == [("Go.",)]
    assert read_rows("en=" + write("stdin", "a,b\nGo.,Geh.\n"), columns=("a",)) == [("Go.",)]
    assert read_rows("en=a.txt", columns=("a",)) == [("Some text.",)]
    assert read_rows("en=" + write("indented", "\tGo.\n")) == [("Go.",)]
    assert read_rows("en=deu.txt", lines="document") == [("Go.\tGeh.\n",)]


@pytest.mark.parametrize(
    ("name", "language"),
    [("x.npi", "npi"), ("x.ne.txt", "ne"), ("x.pt-BR", "pt_BR"), ("x.raw", "und"), ("x.md", "und")],
)
def test_which_suffixes_are_languages(name, language):
    assert found(write(name, "text\n"))[0][0] == (language,)


def test_awkward_paths(monkeypatch, tmp_path):
    for name in ("lr=1.txt", "my [ü] file.txt", "a,b.en"):
        assert found(write(name, "text\n"))[0][2] == [name]
    assert found("en,de=a,b.en,train.de")[0][2] == ["a,b.en", "train.de"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert found("en=~/a.txt")[0][2] == [str(tmp_path / "a.txt")]


def test_a_glob_means_the_same_from_another_folder():
    write("odd [1]/x.txt", "text\n")
    os.chdir("odd [1]")
    pattern, expected = absolute("*.txt"), str(Path("x.txt").absolute())
    os.chdir("..")
    assert found(pattern)[0][2] == [expected]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.txt", "missing.txt: no such file"),
        ("en=", "lacks a path"),
        ("e n=a.txt", "not a language name"),
        ("en,en=pairs.tsv", "one language twice"),
        ("en,de,fr=train.en,train.de", "3 languages but 2 files"),
        ("en,de=wiki,train.de", "2 and 1 files"),
    ],
)
def test_a_bad_name_is_explained(spec, message):
    with pytest.raises(xlm.DataError, match=message):
        found(spec)


def languages_of(*specs, **files):
    for name, text in files.items():
        write(name, text)
    return [languages for languages, _, _ in found(*specs)]


@pytest.mark.parametrize("stem", ["Corpus.de-en", "corpus"])
def test_files_that_accompany_a_corpus_are_left_out(stem):
    files = {
        "de": "Geh.\n",
        "en": "Go.\n",
        "ids": "de/1.xml.gz\ten/1.xml.gz\t1\t1\n",
        "scores": "1.5",
    }
    files |= {"id": "7\n", "xml": '<?xml version="1.0"?>\n<cesAlign></cesAlign>\n'}
    with pytest.warns(xlm.XLMWarning, match=f"not read.*{stem}.ids"):
        files = {f"{stem}.{suffix}": text for suffix, text in files.items()}
        assert languages_of(f"{stem}.*", **files) == [("de", "en")]


@pytest.mark.parametrize("suffixes", ["aa ab", "aa ab ac ad ae af", "aaa aab aac"])
def test_the_shards_of_split_are_one_language(suffixes):
    names = [f"wiki.{suffix}" for suffix in suffixes.split()]
    assert languages_of(*names, **dict.fromkeys(names, "Text.\n")) == [("und",)]
    assert languages_of(names[-1]) == [("und",)]


def test_programs_are_one_language_but_czech_and_polish_are_two():
    code = {"cs": "using System;\nclass A {\n}\n", "ts": "let a = 1\n", "pl": 'print("a");\n'}
    assert languages_of("src", **{f"src/a.{k}": text for k, text in code.items()}) == [("und",)]
    prose = {"news/a.cs": "Prší (a fouká);\n", "news/b.pl": "Pada deszcz.\n"}
    assert languages_of("news", **prose) == [("cs",), ("pl",)]


@pytest.mark.parametrize("suffix", ["tar", "zh_cn", "vec_Latn", "vec", "es_419", "bak"])
def test_a_code_that_looks_like_a_file_type_pairs_up(suffix):
    files = {"dev.es": "Ven.\n", f"dev.{suffix}": "Simí.\n"}
    assert languages_of(*files, **files) == [("es", suffix)]


def test_a_backup_beside_a_pair_is_no_third_language():
    assert languages_of("train.*", **{"train.bak": "Some text.\n"}) == [("und",), ("de", "en")]


def test_a_backup_is_no_translation():
    files = {"t.en": "Go.\nCome.\nStay.\n", "t.bak": "Go.\nCome.\n"}
    assert languages_of(*files, **files) == [("und",), ("en",)]


def test_the_strings_of_a_program_are_prose():
    files = {"ui.en": "Open file(s)\nHello {name}\n", "ui.de": "Datei(en)\nHallo {name}\n"}
    assert languages_of(*files, **files) == [("en", "de")]


@pytest.mark.parametrize("spec", ["corpus", "corpus/**/*"])
def test_runs_and_exported_models_are_no_data(spec, recwarn):
    own = "run/checkpoint_last.pt run/tensorboard/events run/earlier-1/vocab.txt hub/config.json"
    for name in f"{own} hub/model.safetensors hub/README.md a.txt".split():
        write(f"corpus/{name}", "Text.\n")
    assert find_files(spec) == [Path("corpus/a.txt")] and not recwarn
    write("corpus/run/b.txt", "Text.\n")
    with pytest.warns(xlm.XLMWarning, match="lie in a run's folder: corpus/run/b.txt"):
        find_files(spec)


def test_a_file_that_is_named_twice_is_read_once():
    assert len(found("wiki", "wiki/1.txt")[0][2]) == 2


def test_patterns_pair_their_files_by_name_where_the_alphabet_would_not():
    for stem in ("a", "a.e"):  # a.de comes before a.e.de, but a.en after a.e.en
        write(f"both/{stem}.en", f"{stem} in English\n")
        write(f"both/{stem}.de", f"{stem} auf Deutsch\n")
    assert sorted(read_rows("en,de=both/*.en,both/*.de")) == [
        ("a in English", "a auf Deutsch"),
        ("a.e in English", "a.e auf Deutsch"),
    ]

import json
import re
from pathlib import Path

import pytest

import xlm
from tests.support import jsonl, write
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.tag.data import TagFormat, open_tagged

WORDS = [["Ada", "Obi", "saw", "#", "Ìbàdàn"], ["#tag", "Eko", "Ife"]]
TAGS = [["B-PER", "I-PER", "O", "O", "B-LOC"], ["O", "B-LOC", "B-LOC"]]
EXPECTED = list(zip(WORDS, TAGS, strict=True))
CONLLU = """# sent_id = 1
# text = Don't go
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	VB	Mood=Imp	3	aux	_	NER=B-X
2	n't	not	PART	RB	_	3	advmod	_	_
2.1	so	so	ADV	RB	_	_	_	_	_
3	go on	go	VERB	VB	_	0	root	_	SpaceAfter=No

"""


def conll(row="{word} {tag}\n", tags=TAGS, before="", between="\n"):
    """The sentences as a file. In `row`, {s} numbers the sentence and {n} the word."""
    sentences = []
    for s, (words, sentence_tags) in enumerate(zip(WORDS, tags, strict=True)):
        text = before
        for n, (word, tag) in enumerate(zip(words, sentence_tags, strict=True), start=1):
            text += row.format(s=s, n=n, word=word, tag=tag)
        sentences.append(text)
    return between.join(sentences)


def kaggle_csv():
    """Only a sentence's first row has its number."""
    rows = conll('{s}:{n},"{word}",NN,{tag}\n', between="").replace(":1,", ",")
    return "Sentence #,Word,POS,Tag\n" + re.sub(r"\d:\d,", ",", rows)


def source_of(path, *columns):
    (source,) = find_sources([path], ReadOptions(columns=columns), [TagFormat()])
    return source


def read(path, *columns):
    """Each sentence's words and tags."""
    sentences = []
    for block in read_source(source_of(path, *columns)):
        sentences += block.payload
    return sentences


@pytest.mark.parametrize(
    "text",
    [
        conll(),
        conll("{word}\t{tag}\t\r\n", between="\t\r\n\r\n"),
        conll("  {word}   {tag} \n").rstrip(),
        "\ufeff" + conll().replace("Ì", "I\u0300"),
        conll().encode("utf-16"),
        "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}\n"),
        conll("{word} NN {tag}\n", between="-DOCSTART- O\n"),
        conll("{word} {tag} 0.9 _\n"),
        conll("{word} _ _ {tag}\n", before="# id 12ab\tdomain=yo\n"),
        conll("{n}\t{word}\t{tag}\t-\t-\n", before="# sent_id = 4\n# text = a b\n"),
        conll(before="# 12\n"),
        conll('"{word}"\t"{tag}"\n', between='""\t""\n'),
        conll("{tag}\t{word}\n"),
        conll("{n}\t{word}\t{tag}\tO\n").replace("B-LOC\tO", "B-LOC\tB-PER"),
        conll("7-{n}\t{word}\t{tag}\n"),
        "word\tner\tchunk\n" + conll("{word}\t{tag}\tB-NP\n"),
        "sentence_id\twords\tlabels\n" + conll("{s}\t{word}\t{tag}\n", between=""),
        kaggle_csv(),
        "word;tag\n" + conll("{word};{tag}\n", between=";\n"),
        "Token\tTag\n" + conll("{word}\t{tag}\n"),
        conll(tags=[["I-PER", "I-PER", "O", "O", "I-LOC"], ["O", "I-LOC", "B-LOC"]]),
        conll(tags=[["B-PER", "E-PER", "O", "O", "S-LOC"], ["O", "S-LOC", "S-LOC"]]),
        conll(tags=[["B-PER", "L-PER", "O", "O", "U-LOC"], ["O", "U-LOC", "U-LOC"]]),
        "".join(json.dumps({"id": 1, "words": w, "tags": t}) + "\n" for w, t in EXPECTED),
        "\n\n".join(json.dumps({"pos_tags": w, "tokens": w, "ner_tags": t}) for w, t in EXPECTED),
    ],
)
def test_every_form_reads_alike(text):
    assert read(write("a.txt", text)) == EXPECTED


def test_conllu_has_only_its_words():
    path = write("a.txt", CONLLU)
    words = ["Do", "n't", "go on"]
    assert read(path) == read(path, "4") == [(words, ["AUX", "PART", "VERB"])]
    assert read(path, "XPOS") == [(words, ["VB", "RB", "VB"])]
    assert read(path, "NER") == [(words, ["B-X", "O", "O"])]
    with pytest.raises(xlm.DataError, match="no word of"):
        read(path, "ner")
    assert read(path, "lemma", "Mood") == [(["do", "not", "go"], ["Imp", "O", "O"])]


def test_columns_pick_the_tag_or_also_the_word():
    path = write("a.txt", conll("{word} N{n} x {tag}\n"))
    assert read(path, "2")[1] == (WORDS[1], ["N1", "N2", "N3"])
    assert read(path, "2", "4")[1] == (["N1", "N2", "N3"], TAGS[1])
    with pytest.raises(xlm.DataError, match=r"no column 5.*Ada N1 x B-PER"):
        read(path, "5")
    assert read(jsonl("a.jsonl", [{"w": ["a", "b"], "t": [3, 4]}]), "w", "t")[0][1] == ["3", "4"]


def test_single_letters_among_parts_of_speech_are_no_spans():
    tags = [["I", "O", "N", "V", "I"], ["N", "B", "I"]]
    assert read(write("a.txt", conll(tags=tags))) == list(zip(WORDS, tags, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.txt", conll().replace("saw O", "saw"), "line 3: 'saw' has 1 column"),
        ("a.txt", conll().replace("Eko", "Eko City"), "line 8: 'Eko City B-LOC' has 3 column"),
        ("a.txt", conll().replace("saw O", "saw 0"), "line 3: '0' is not O"),
        ("a.txt", conll().replace("I-PER", "PER"), "line 2: 'PER' is not O"),
        ("a.conllu", CONLLU.replace("\tadvmod", ""), "line 5: .* is not CoNLL-U"),
        ("a.conllu", CONLLU.replace("PART", "_"), "line 5: a word has no tag"),
        ("a.jsonl", '{"words": ["a"], "tags": ["O"]}\n{"words": ["a"], "tags": []}', "line 2: it"),
        ("a.jsonl", '{"words": ["a"], "tags": ["O"]}\n{"words": ["a"], "ta', "line 2: expected"),
        ("a.jsonl", '{"words": ["a"], "tags": [null]}', "line 1: expected a string"),
    ],
)
def test_a_bad_line_is_named(name, text, fault):
    with pytest.raises(xlm.DataError, match=f"{re.escape(name)}, {fault}"):
        read(write(name, text))


@pytest.mark.parametrize(
    ("name", "language"),
    [("train.bio", "und"), ("dev.yo.conll", "yo"), ("te_mtg-ud-dev.conllu", "te"), ("a.ha", "ha")],
)
def test_the_name_may_tell_the_language(name, language):
    source = source_of(write(name, CONLLU if "conllu" in name else conll()))
    assert (source.languages, source.kind) == ((language,), "tagged")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1\tAde lo si Eko .\n2\tOla de ile .\n", None),
        ("He met Elizabeth I\n", None),
        ("Each word gets a tag\nSo\rit goes\nHere too\nAnd in this one too\n", None),
        ("1 So RB\n2 it PRP\n\n" + "1 Yes UH\n\n" * 5, ["So", "it"]),
        ("# SYM\n1 NUM\n", ["#", "1"]),
        ("Hello\n\nThanks\nGood morning Ade\n", None),
        ("Ade PROPN\nlo VERB\n", ["Ade", "lo"]),
        ('Ade\tB-PER\nlo\t\n""""\t\n', ["Ade", "lo", '"']),
        ('{"tokens": ["Ade", "lo"], "labels": [0]}', ["Ade", "lo"]),
    ],
)
def test_a_taggers_input_is_told_from_plain_text(text, words):
    file = open_tagged(Path(write("a.txt", text)), ReadOptions(), ["O", "B-PER"])
    if words is None:
        assert file is None
    else:
        assert next(file.sentences()).words == words


def test_a_feature_is_written_to_feats():
    file = open_tagged(Path(write("a.txt", CONLLU)), ReadOptions())
    written = file.with_tags(next(file.sentences()), ["O", "O", "Ind"], "Mood")
    assert written == CONLLU.replace("Mood=Imp", "_").replace("VB\t_\t0", "VB\tMood=Ind\t0")


def test_tags_are_written_as_a_further_column_of_a_spreadsheet():
    file = open_tagged(Path(write("a.csv", "word,tag\nAda,B-PER\nsaw,O\n")), ReadOptions())
    written = file.with_tags(next(file.sentences()), ["O", "a,b"], "NER")
    assert written == 'word,tag,predicted\nAda,B-PER,O\nsaw,O,"a,b"\n'


@pytest.mark.parametrize(
    ("text", "name"),
    [(conll(), "Conll"), (CONLLU, "ConllU"), ('{"words": ["a"], "tags": ["O"]}', "JsonLines")],
)
def test_a_digest_names_the_format_as_stored_checkpoints_do(text, name):
    assert TagFormat().digest(source_of(write("a.txt", text))) == [name]


def test_plain_text_is_left_to_other_tasks(pairs):
    assert source_of(write("a.txt", "\n".join(en for en, _ in pairs))).kind == "text"

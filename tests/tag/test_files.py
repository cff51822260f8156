import json
import re
import string
from pathlib import Path

import pytest

import xlm
from tests.support import jsonl, write
from xlm.config import TrainOptions
from xlm.data.blocks import Findings
from xlm.data.formats import Claim, ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.data.tagged.schemes import spelling_of_labels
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
        sentences += [(row.words, row.tags) for row in block.payload]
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
        "word\tpos\tner_tag\n" + conll("{word}\tN{n}\t{tag}\n"),
        "word\tPOS tag\tKategorie\n" + conll("{word}\tN{n}\t{tag}\n"),
        "Token\tEntity\n" + conll("{word}\t{tag}\n"),
        "Wort;Kategorie\n" + conll("{word};{tag}\n", between=";\n"),
        "token nerTag\n" + conll(),
        "Names in the news\n\nToken\tEntity\n" + conll("{word}\t{tag}\n"),
        "Names, part 2,\n,\nword,tag\n" + conll("{word},{tag}\n", between=",\n"),
        "sep=;\nword;tag\n" + conll("{word};{tag}\n", between=";\n"),
        "tag,word,\n" + conll("{tag}, {word},\n"),
        "word,tag\n" + conll("{word},{tag}\n", between="word,tag\n"),
        "word_id,word,tag\n" + conll("{n},{word},{tag}\n", between=""),
        "word,tag\n" + conll("{word},{tag}\n").replace(",O", ","),
        conll("{word},{tag}\n"),
        conll("{n}\t{word}\t{tag}\tO\n", before="#\thttp://example.org\t[2009-10-17]\n"),
        "token,Kategorie,predicted\n" + conll("{word},{tag},O\n"),
        conll("s{s}\t{word}\t{tag}\n", between=""),
        conll("{word}\t{tag}\t{s}\n", between=""),
        json.dumps([{"tokens": w, "bio_tags": t} for w, t in EXPECTED], indent=2),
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
    with pytest.raises(xlm.DataError, match=r"(?s)no single column for --columns 5.*Ada.*B-PER"):
        read(path, "5")
    assert read(jsonl("a.jsonl", [{"w": ["a", "b"], "t": [3, 4]}]), "w", "t")[0][1] == ["3", "4"]


def test_single_letters_among_parts_of_speech_are_no_spans():
    tags = [["I", "O", "N", "V", "I"], ["N", "B", "I"]]
    assert read(write("a.txt", conll(tags=tags))) == list(zip(WORDS, tags, strict=True))


def sixty_sentences(row):
    """In `row`, {i} numbers the rows, {s} the sentence, {d} its document, {k} its place there."""
    rows = []
    for s in range(60):
        for word, tag in zip(WORDS[s % 2], TAGS[s % 2], strict=True):
            rows.append(row.format(i=len(rows), s=s, d=s // 20, k=s % 20, word=word, tag=tag))
    return rows


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",sentence_id,word,tag", "{i},{s},{word},{tag}"),
        ("word,tag,sentence_id", "{word},{tag},{s}"),
        ("doc_id,sentence_id,word,tag", "d{d},{k},{word},{tag}"),
        ("Text,Satz,Wort,Marke", "{d},{k},{word},{tag}"),
        ('"sent","token","ner"', '"{i}",{s},"{word}","{tag}"'),
        ("tag;Sentence #;word", "{tag};Sentence: {s};{word}"),
        ("", "{d}\t{k}\t{word}\t{tag}"),
    ],
)
@pytest.mark.parametrize("empty_row", [None, "", ",,"])
def test_ids_in_any_column_tell_the_sentences(header, row, empty_row):
    rows = sixty_sentences(row)
    if empty_row is not None:
        rows.insert(10, empty_row if "," in row else "")
    assert read(write("a.csv", "\n".join([header, *rows]))) == EXPECTED * 30


def test_a_header_in_any_language_stands_out_over_parts_of_speech():
    path = write("a.tsv", "Palabra\tEtiqueta\n" + "Ada\tPROPN\nvino\tVERB\n\n" * 5)
    assert read(path) == [(["Ada", "vino"], ["PROPN", "VERB"])] * 5


def test_blank_rows_end_the_sentences_of_a_document():
    text = "doc_id,word,tag\n"
    for document in range(3):
        text += conll(f"{document},{{word}},{{tag}}\n", between=",,\n") + ",,\n"
    assert read(write("a.csv", text)) == EXPECTED * 3


def test_full_stops_end_sentences_if_nothing_else_does():
    path = write("a.csv", "word,tag\n" + "Ada,B-PER\nleft,O\n?,O\n!,O\n" * 60)
    assert read(path) == [(["Ada", "left", "?", "!"], ["B-PER", "O", "O", "O"])] * 60


def test_a_word_may_be_a_delimiter_or_a_quotation_mark():
    words = ['"', '"', "Ada", ",", "1,000", '"']
    rows = "".join(f"0,{word},O\n" for word in words) + "1,Eko,B-LOC\n1,is,O\n" * 30
    assert read(write("a.csv", "sentence,word,tag\n" + rows))[0][0] == words
    assert read(write("b.txt", conll().replace("Eko", "Eko City")))[1][0][1] == "Eko City"


def test_a_workbook_is_read_like_any_table():
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["Names in the news"])
    workbook.active.append(["Token", "Entity"])
    for words, tags in EXPECTED:
        for row in [*zip(words, tags, strict=True), []]:
            workbook.active.append(row)
    workbook.save("a.xlsx")
    assert read("a.xlsx") == EXPECTED


# Ada Obi Jr, then Eko and Ife side by side.
BIO = "B-PER I-PER I-PER O B-LOC B-LOC O"
SPELLINGS = [
    BIO,
    "B_PER I_PER I_PER O B_LOC B_LOC O",
    "B.PER I.PER I.PER O B.LOC B.LOC O",
    "PER-B PER-I PER-I O LOC-B LOC-B O",
    "PER_B PER_I PER_E O LOC_S LOC_S O",
    "b-per i-per i-per o b-loc b-loc o",
    "B-PER I-PER I-PER o B-LOC B-LOC o",
    "B-PER I-PER I-PER 0 B-LOC B-LOC 0",
    "B-PER I-PER I-PER OTHER B-LOC B-LOC OTHER",
    "I-PER I-PER I-PER O I-LOC B-LOC O",
    "I-PER I-PER I-PER O E-LOC I-LOC O",
    "I-PER I-PER E-PER O E-LOC E-LOC O",
    "B-PER I-PER E-PER O S-LOC S-LOC O",
    "B-PER I-PER L-PER O U-LOC U-LOC O",
    "B-PER M-PER E-PER O S-LOC S-LOC O",
    "B_PER M_PER E_PER O W_LOC W_LOC O",
]


def tagged_as(tags):
    return write("a.txt", "".join(f"w{n} {tag}\n" for n, tag in enumerate(tags.split())))


@pytest.mark.parametrize("tags", SPELLINGS)
def test_every_spelling_and_scheme_reads_as_bio(tags):
    ((_, bio_tags),) = read(tagged_as(tags))
    assert " ".join(bio_tags).upper() == BIO


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B I O B B", "B I O B B"),
        ("b i o b", "B I O B"),
        ("B M E S S", "B I I B B"),
        ("PERSON PERSON O CITY", "B-PERSON I-PERSON O B-CITY"),
        ("B-PER i-per O B-PER I_PER", "B-PER I-PER O B-PER I-PER"),
    ],
)
def test_tags_may_lack_their_type_or_their_letter(tags, expected):
    assert read(tagged_as(tags))[0][1] == expected.split()


@pytest.mark.parametrize(
    "tags",
    [
        "S I E",
        "S I E O",
        "NN-B PRON S I E O",
        "NN-B VB PRON",
        "PRON NOUN O",
        "N_NN S_X V_VM O",
        "Loc Nom O",
    ],
)
def test_labels_that_only_look_like_those_of_spans_stay_plain(tags):
    assert read(tagged_as(tags))[0][1] == tags.split()
    assert spelling_of_labels(tags.split()) is None


GOOD_RECORD = '{"words": ["a"], "tags": ["O"]}\n'


@pytest.mark.parametrize(
    ("name", "good", "bad", "fault"),
    [
        ("a.txt", "Ada B-PER\nsaw O\n", " O\n", "no word"),
        ("a.txt", "Ada\tB-PER\nsaw\tO\n", "\tO\n", "no word"),
        ("a.txt", "Ada B-PER\nsaw O\n", "saw\n", "not 2 columns"),
        ("a.txt", "Ada B-PER\nsaw O\n", "saw O O\n", "not 2 columns"),
        ("a.txt", "Ada B-PER\nObi I-PER\nsaw O\n", "Obi PER\n", "unlike those of spans"),
        ("a.csv", "Ada,B-PER\nsaw,O\n", "saw,\n", "without a tag"),
        ("a.conllu", CONLLU, "1\tDo\n", "nine more columns"),
        ("a.jsonl", GOOD_RECORD, '{"words": ["a"], "tags": []}\n', "one tag for each"),
        ("a.jsonl", GOOD_RECORD, '{"words": ["a"], "tags": [null]}\n', "one tag for each"),
        ("a.jsonl", GOOD_RECORD, '{"words": ["a"], "ta\n', "not a JSON object"),
    ],
)
def test_a_few_bad_lines_are_left_out_and_shown_but_many_are_refused(name, good, bad, fault):
    sound = (good + "\n") * 30
    path = write(name, sound + (good + bad + "\n") * 2)
    assert read(path) == read(write("sound-" + name, (good + "\n") * 32))
    findings = Findings()
    list(read_source(source_of(path), findings))
    line = (sound + good).count("\n") + 1
    shown = "\n".join(findings.describe(name, [name]))
    assert re.search(rf"dropped 2 \(.*{fault}.*\)\n  {name}, line {line}: ", shown)

    with pytest.raises(xlm.DataError, match=f"12 of the .* line {line} .*{fault}"):
        read(write(name, sound + (good + bad + "\n") * 12))


@pytest.mark.parametrize(
    "text",
    [conll() * 9 + "x" * 1_100_000 + " O\n", GOOD_RECORD + GOOD_RECORD.replace("a", "a" * 600_000)],
    ids=["conll", "json"],
)
def test_a_line_has_a_stated_limit(text):
    with pytest.raises(xlm.DataError, match="over 1,000,000 characters"):
        read(write("a.txt", text))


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
    file = open_tagged(Path(write("a.txt", CONLLU)), ReadOptions(columns=("Mood",)))
    written = file.with_tags(next(file.sentences()), ["O", "O", "Ind"])
    assert written == CONLLU.replace("Mood=Imp", "_").replace("VB\t_\t0", "VB\tMood=Ind\t0")


def test_tags_are_written_as_a_further_column_of_a_spreadsheet():
    file = open_tagged(Path(write("a.csv", "word,tag\nAda,B-PER\nsaw,O\n")), ReadOptions())
    written = file.with_tags(next(file.sentences()), ["O", "a,b"])
    assert written == 'word,tag,predicted\nAda,B-PER,O\nsaw,O,"a,b"\n'


@pytest.mark.parametrize(
    ("text", "name"),
    [(conll(), "Conll"), (CONLLU, "ConllU"), ('{"words": ["a"], "tags": ["O"]}', "JsonLines")],
)
def test_a_digest_names_the_format_as_stored_checkpoints_do(text, name):
    assert TagFormat().digest(source_of(write("a.txt", text))) == [name]


def test_a_dictionary_is_left_to_other_tasks():
    path = write(
        "a.tsv", "".join(f"dog{letter}\tHund{letter}\n" for letter in string.ascii_letters)
    )
    claim = TagFormat(TrainOptions.of({"task": "tag+masked"})).claim(
        Path(path), "en", ReadOptions()
    )
    assert claim == Claim.NONE


def test_plain_text_is_left_to_other_tasks(pairs):
    assert source_of(write("a.txt", "\n".join(en for en, _ in pairs))).kind == "text"

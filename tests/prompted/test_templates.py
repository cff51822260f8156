"""From records to prompts and back, without a model."""

import json

import pytest

import xlm
from tests.records import RECORDS
from tests.support import jsonl, write
from xlm.config.presets import shipped_names
from xlm.data.blocks import Findings
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.loading import load_vocabulary
from xlm.prompted.data import RecordFormat, with_tag_values
from xlm.prompted.encoding import TemplateEncoder
from xlm.prompted.options import PromptedOptions
from xlm.prompted.records import RecordError, examples_of, input_of
from xlm.prompted.templates import FOLDER, read_template, templates_of

TWO_FIELDS = """
[[field]]
name = "a"
marker = "<a>"
{}
[[field]]
name = "b"
marker = "<b>"
target = true
"""
DBR = "http://dbpedia.org/resource/"
DBO = "http://dbpedia.org/ontology/"


def shown(encoder, ids):
    return "".join(encoder.tokenizer.tokens[token_id] for token_id in ids).replace("▁", " ")


def encoder_for(tokenizer, template):
    if isinstance(template, str):
        template = read_template(template)
    return TemplateEncoder(template, tokenizer.with_controls(template.control_tokens))


def prompt_of(tokenizer, template, record):
    encoder = encoder_for(tokenizer, template)
    return shown(encoder, encoder.encode_prompt(input_of(encoder.template, record)).ids)


def sources_of(template, *specs, **options):
    formats = [RecordFormat(PromptedOptions(template=(template,)))]
    return find_sources(specs, ReadOptions(**options), formats)


def read_rows(template, *specs, findings=None, **options):
    """Return the texts of each prompt and its target."""
    rows = []
    for source in sources_of(template, *specs, **options):
        for block in read_source(source, findings):
            rows += zip(*block.sides, strict=True)
    return rows


def test_every_shipped_template_has_test_records():
    assert shipped_names(FOLDER) == sorted(RECORDS)


def test_lists_repeat_their_marker_and_speakers_alternate(tokenizer):
    record = {"persona": ["a", "b"], "dialogue": [["c", "d"], ["e", "f"], ["g", "h"], ["i", "j"]]}
    replies = examples_of(read_template("dialogue"), record)
    assert [example.references for example in replies] == [[("d",)], [("f",)], [("h",)], [("j",)]]
    expected = "<persona> a<persona> b<partner> e<self> f<partner> g<self> h<partner> i<self>"
    assert prompt_of(tokenizer, "dialogue", replies[-1].input.record) == expected
    assert prompt_of(tokenizer, "dialogue", record) == expected  # and not the last reply
    messages = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    (example,) = examples_of(read_template("dialogue"), {"history": messages, "response": "c"})
    for asked in ({"history": messages}, json.loads(example.input.to_json())):
        assert prompt_of(tokenizer, "dialogue", asked) == "<self> a<partner> b<self>"


def test_a_dialogue_may_be_an_object(tokenizer):
    assert prompt_of(tokenizer, "dialogue", {"dialogue": {"a": "b"}}) == "<self> a<partner> b<self>"


def test_an_object_is_its_text_or_is_refused():
    record = {"context": "a", "question": "b", "answers": {"text": ["c"], "answer_start": [5]}}
    assert examples_of(read_template("qa"), record)[0].references == [("c",)]
    with pytest.raises(RecordError, match="an object with no `text`"):
        examples_of(read_template("qa"), record | {"answers": {"value": "c"}})


@pytest.mark.parametrize(
    "data", ["a[b c], d[e]", {"a": "b c", "d": "e"}, [["a", "b c"], ["d", "e"]]]
)
def test_attributes_come_in_three_forms(tokenizer, data):
    assert (
        prompt_of(tokenizer, "data-to-text", {"mr": data})
        == "<attribute> a<value> b c<attribute> d<value> e<text>"
    )


@pytest.mark.parametrize(
    ("cut", "expected"), [("end", "<x> a<y> a<b>"), ("start", "<y> a<x> a<b>")]
)
def test_a_field_is_cut_on_its_side_and_keeps_a_marker(tokenizer, cut, expected):
    template = write(
        "t.toml", TWO_FIELDS.format(f'limit = 4\ncut = "{cut}"').replace('"<a>"', '["<x>", "<y>"]')
    )
    assert prompt_of(tokenizer, template, {"a": ["a", "a a a", "a"]}) == expected


def test_a_cut_target_teaches_no_ending(tokenizer):
    encoder = encoder_for(tokenizer, write("t.toml", TWO_FIELDS.format("") + "limit = 3"))
    record_input = input_of(encoder.template, {"a": "a"})
    whole = encoder.encode_target(record_input, ("a a",))
    cut = encoder.encode_target(record_input, ("a a a",))
    assert whole.ids == [*cut.ids, tokenizer.eos_id]
    assert cut.was_cut
    assert not whole.was_cut


@pytest.mark.parametrize("vocabulary", ["ours", "gpt2"])
def test_markers_in_a_text_stay_text(tokenizer, published, vocabulary):
    if vocabulary == "gpt2":
        tokenizer = load_vocabulary(str(published("gpt2")))[0]
    encoder = encoder_for(tokenizer, "translation")
    text = "a <translation> <eos> <|endoftext|> b"
    record_input = input_of(encoder.template, {"source": text})
    prompt = encoder.encode_prompt(record_input).ids
    target = encoder.encode_target(record_input, (text,)).ids
    controls = encoder.tokenizer.controls.values()
    control_ids = [token_id for token_id in prompt + target if token_id in controls]
    assert control_ids == [*encoder.marker_ids, encoder.tokenizer.eos_id]
    assert encoder.decode_target(record_input, target[:-1]) == {"translation": text}


@pytest.mark.parametrize(
    ("question", "entities", "query", "prompt"),
    [
        (
            "Who made Go and dart?",
            ["Dart_(language)", "Go_(language)"],
            f"ASK {{ <{DBR}Dart_(language)> ?p <{DBR}Go_(language)> }}",
            "<question> Who made ENT1 and ENT2?<query>",
        ),
        (
            "Is Paris, Texas in Paris?",
            ["Paris", "Zoo", "Paris,_Texas", "C++", "Paris"],
            f"ASK {{ <{DBR}Paris,_Texas> dbr:Zoo <{DBR}Paris>. dbr:C++ ?p dbr:Paris}}",
            "<entity> ENT3 C++<entity> ENT4 Zoo<question> Is ENT1 in ENT2?<query>",
        ),
        (
            "Where is Cairo University?",
            ["cairo university: Q19", "egypt: Q1"],
            "ASK { wd:Q19 wdt:P17 wd:Q1 }",
            "<entity> ENT2 egypt<question> Where is ENT1?<query>",
        ),
    ],
)
def test_entities_are_masked_and_restored(question, entities, query, prompt):
    tokenizer = xlm.Tokenizer.learn([question, query, prompt], kind="char")
    record = {"question": question, "entities": entities, "sparql": query}
    assert prompt_of(tokenizer, "sparql-masked", record) == prompt.replace("> ", ">")
    (example,) = examples_of(read_template("sparql-masked"), record)
    (masked,) = example.input.to_model((query,))
    for entity in entities:
        assert entity.rpartition(" ")[2] not in masked
    assert example.input.from_model((masked,)) == (query,)


@pytest.mark.parametrize(
    ("query", "written"),
    [
        (
            f"SELECT DISTINCT ?uri WHERE {{ <{DBR}Go> <{DBO}madeBy> ?x. ?x <{DBO}co-owner> ?uri}}",
            "LIST { ENT1! madeBy@ THAT. THAT <dbo:co-owner> URI}",
        ),
        (
            'ASK { wd:Go rdfs:label "Go!"@en, "a@b" FILTER(isURI(?uri2)) }',
            'ASK { wd:ENT1 rdfs:label "\\Go!"@en, "\\a@b" FILTER(is\\URI(URI2)) }',
        ),
        # Without a space, the variable's short form would become part of the name.
        (f"ASK {{ ?x<{DBO}madeBy> dbr:Go }}", f"ASK {{ ?x<{DBO}madeBy> dbr:ENT1 }}"),
    ],
)
def test_any_query_comes_back_from_its_short_form(query, written):
    record = {"question": "Go?", "entities": ["Go"], "sparql": query}
    (example,) = examples_of(read_template("sparql-masked"), record)
    assert example.input.to_model((query,)) == (written,)
    assert example.input.from_model((written,)) == (query,)


def test_a_query_that_would_not_come_back_is_refused():
    record = {"question": "Go?", "entities": ["Go"], "sparql": "ASK { dbr:Go ?p dbr:ENT1 }"}
    with pytest.raises(RecordError, match="already holds a placeholder"):
        examples_of(read_template("sparql-masked"), record)


def test_tags_follow_their_words_into_pieces_and_placeholders(tokenizer):
    record = {
        "question": "Zqé likes New York?",
        "words": ["Zqé", "likes", "New", "York", "?"],
        "pos": ["N", "V", "P", "Q", "X"],
        "depth": [1, 0, 2, 1, 1],
        "entities": ["New_York"],
        "sparql": "ASK {}",
    }
    sources = sources_of("sparql-masked", jsonl("a.jsonl", [record]))
    encoder = encoder_for(tokenizer, with_tag_values(sources[0].template, sources))
    prompt = encoder.encode_prompt(input_of(encoder.template, record))
    ids_by_tags = {}
    for token_id, *tag_ids in zip(prompt.ids, *prompt.tag_ids, strict=True):
        ids_by_tags.setdefault(shown(encoder, tag_ids), []).append(token_id)
    assert shown(encoder, ids_by_tags.pop("<pad><pad>")) == "<question><query>"
    assert {tags: tokenizer.decode(ids) for tags, ids in ids_by_tags.items()} == {
        "<depth:1><pos:N>": "Zqé",
        "<depth:0><pos:V>": "likes",
        "<depth:2><pos:P>": "ENT1",
        "<depth:1><pos:X>": "?",
    }
    with pytest.raises(RecordError, match="not one 'pos' for each word"):
        input_of(encoder.template, record | {"pos": ["N"]})


def test_records_come_as_json_tables_or_pairs():
    expected = [("a, b", "c"), ("d", "e")]
    records = jsonl("a.jsonl", [{"src": "a, b", "tgt": "c"}, {"src": "d", "tgt": "e"}])
    assert read_rows("translation", records) == expected
    titled = write("a.csv", 'Title\nid,Target,Source\n1,c,"a, b"\n2,e,d\n')
    assert read_rows("translation", titled) == expected
    other_names = write("b.tsv", "y\tx\nc\ta, b\ne\td\n")
    assert read_rows("translation", other_names, columns=("x", "y")) == expected
    pairs = write("c.tsv", "a, b\tc\nd\te\n")
    assert read_rows("translation", pairs) == expected
    assert read_rows("translation", write("t.en", "a, b\nd\n"), write("t.de", "c\ne\n")) == expected

    with pytest.raises(xlm.DataError, match="holds pairs, but the template qa needs document, q"):
        read_rows("qa", pairs)
    with pytest.raises(xlm.DataError, match="Name those for document, summary"):
        read_rows("summary", write("d.csv", "headline,text\na,b\n"))
    with pytest.raises(xlm.DataError, match="two columns called source"):
        read_rows("translation", write("e.csv", "source,Source,target\na,b,c\n"))


def test_a_record_that_lacks_a_field_is_named_by_line_and_field():
    good = [{"source": "a", "summary": ["b", "c"]}] * 5
    findings = Findings()
    path = jsonl("a.jsonl", [*good, {"source": "d"}, {"summary": "e", "text": None}])
    assert len(read_rows("summary", path, findings=findings)) == 10
    notes = "\n".join(findings.describe(path, [path]))
    assert "lacks the field 'summary' or" in notes and "a.jsonl, line 6" in notes
    assert "lacks the field 'document' or" in notes and "a.jsonl, line 7" in notes
    with pytest.raises(xlm.DataError, match=r"line 1 \(the record lacks the field 'question'\)"):
        read_rows("sparql", jsonl("b.jsonl", [{"sparql": "a"}]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a .* to read"),
        (TWO_FIELDS.format("limt = 3"), "field 1: unknown key 'limt'. Did you mean limit"),
        (TWO_FIELDS.format('limit = "3"'), "limit must be a whole number"),
        (TWO_FIELDS.format('split = "("'), "no regular expression"),
        (TWO_FIELDS.format("").replace("<a>", "<eos>"), "a marker is a word in brackets"),
        (TWO_FIELDS.format("") + 'from-turns = "a"', "two or more markers"),
        (TWO_FIELDS.format("") + '[[field]]\nname = "c"\nmarker = "<c>"', "targets must come last"),
        (TWO_FIELDS.format("limit = 1"), "at least 2"),
        (TWO_FIELDS.format("limit = true"), "limit must be a whole number"),
        (TWO_FIELDS.format('cut = "middle"'), 'cut must be "start" or "end"'),
        (TWO_FIELDS.format('tags = [""]'), "tags must be text or a list of texts"),
        (TWO_FIELDS.format('shorten = {a = "b"}'), "are for a target"),
        (TWO_FIELDS.format("") + "optional = true", "a target has one marker"),
        (TWO_FIELDS.format("") + 'shorten = {a = "c", b = "c"}', "shortened alike"),
        (TWO_FIELDS.format("") + 'shorten = {"<{name}>" = "c"}', "must stand once"),
        (TWO_FIELDS.format("") + 'shorten = {"<{name}>" = "{name}"}', "beside other text"),
        (TWO_FIELDS.format("").replace('"b"', '"a"'), "two fields have one name"),
        ('metrics = "meteor"\n' + TWO_FIELDS.format(""), "metrics must be among"),
    ],
)
def test_a_faulty_template_is_explained(text, message):
    with pytest.raises(xlm.OptionError, match=message):
        read_template(write("t.toml", text))


def test_a_stored_template_needs_no_file():
    template = read_template(write("t.toml", TWO_FIELDS.format("limit = 7")))
    write("t.toml", "edited")
    stored = PromptedOptions(template=("t.toml",), template_text=(template.text,))
    assert templates_of(stored) == {"t": template}
    with pytest.raises(xlm.OptionError, match="for xlm to set"):
        templates_of(PromptedOptions(template=("t.toml",), template_text=(json.dumps([1]),)))


def test_a_source_that_names_the_publisher_is_not_the_document():
    records = [
        {"source": "cnn", "content": f"It rained {n} days.", "summary": "Rain."} for n in range(4)
    ]
    assert read_rows("summary", jsonl("a.jsonl", records))[0][0] == "It rained 0 days."
    for record in records:
        record["story"] = record.pop("content")
    with pytest.raises(xlm.DataError, match=r"(?s)no sentences in 'source'.*--columns.*It rained"):
        read_rows("summary", jsonl("b.jsonl", records))
    assert (
        read_rows("summary", "b.jsonl", columns=("story", "summary"))[0][0] == "It rained 0 days."
    )


def test_a_missing_target_is_not_learnt():
    records = [{"source": f"Go {n}.", "target": t} for n, t in enumerate([*"abcd", float("nan")])]
    assert len(read_rows("translation", jsonl("a.jsonl", records))) == 4

"""Text as people type it, through a whole translator."""

import json
import re

import pytest
import torch

import xlm
from tests.support import write
from tests.toy_translator import partly_unknown_pairs, table, toy_pairs, train_toy
from xlm.config import GenerateOptions
from xlm.decoding.search import Hypothesis
from xlm.segments.passage import Segmenter
from xlm.tasks import translator as translator_module

SPANS = [
    "https://example.org/a_(b)?c=1&d=%20#e",
    "www.example.org",
    "ana.b+c@mail.example.org",
    "@ana_1",
    "+49 30 1234 5678",
    "0800 11 11 11 11",
    "€30",
    "1,250,000.50",
    "2027-01-01",
    "47",
    "1",
    "B52",
    "{name}",
    "{{ user.name }}",
    "%(count)d",
    "%1$s",
    "[USERNAME]",
    "Привет мир",
    "東京",
    "👩‍👩‍👧🇲🇽",
]


def translator_of(model):
    return model.tasks["translation"].translator()


def passage_of(model, text):
    knowledge = translator_of(model)._knowledge(("en", "es"))
    return Segmenter(knowledge, "en", longest=40).split(text)


@pytest.fixture
def scripted(toy, monkeypatch):
    """Replace the search by a function from the text that the network reads to its output."""

    def script(write_output):
        def generate(transformer, prompts, search, batch_size):
            sources = toy.tokenizer.decode_rows(prompt.ids for prompt in prompts)
            outputs = [toy.tokenizer.encode(write_output(source)) for source in sources]
            return [[Hypothesis(ids, -1.0)] for ids in outputs]

        monkeypatch.setattr(translator_module, "generate", generate)
        return lambda text: toy.translate(text, to="es", lang="en", lexicon_weight=0)

    return script


@pytest.mark.parametrize(
    ("text", "translation"),
    [
        (
            "The dog runs. The cat eats.  Tom sleeps. The red bird jumps. Mary eats.",
            "El perro corre. El gato come.  Tom duerme. El pájaro rojo salta. Mary come.",
        ),
        (
            "  The dog runs.\r\n\r\n\tThe cat eats.\tTom eats. \n",
            "  El perro corre.\r\n\r\n\tEl gato come.\tTom come. \n",
        ),
        ("- The dog runs.\n12. The cat eats.", "- El perro corre.\n12. El gato come."),
        ("fish", "pez"),
        ("Horse", "Caballo"),
        ("red dog", "perro rojo"),
        ("THE BLACK CAT JUMPS.", "EL GATO NEGRO SALTA."),
        ("THE DOG SEES TOM. The cat eats.", "EL PERRO VE TOM. El gato come."),
        ("THE DOG SEES https://a.org/b.", "EL PERRO VE https://a.org/b."),
        ("The BLACK cat jumps.", "El gato NEGRO salta."),
        ("The Black Horse Sleeps.", "El caballo negro duerme."),
        ("The Red Dog Sees Tom.", "El perro rojo ve Tom."),
        ("TOM sees the dog.", "TOM ve el perro."),
        ("The hor<b>se</b> runs.", "El <b>caballo</b> corre."),
        ("The dog<i>2</i> runs.", "El perro<i>2</i> corre."),
        ("The dog, it’s big!", "El perro, es grande!"),
        ("The\xa0ho\xadrse sees the ﬁsh.", "El caballo ve el pez."),
        ("The <b>red</b> dog runs.", "El perro <b>rojo</b> corre."),
        (
            '<p class="a">The dog runs. <i>Tom eats.</i></p>',
            '<p class="a">El perro corre. <i>Tom come.</i></p>',
        ),
        ("😀 The dog 🐕 runs. 🎉", "😀 El perro 🐕 corre. 🎉"),
        ("The dog sees {name}.", "El perro ve {name}."),
        ("The cat eats 1,250 fish.", "El gato come 1,250 pez."),
        ("1", "1"),
        ("", ""),
        (" \n", " \n"),
    ],
)
def test_it_is_translated_as_ordinary_text_is(toy, text, translation):
    assert toy.translate(text, lang="en", to="es") == translation


@pytest.mark.parametrize(
    "search", [{}, {"lexicon_weight": 0}, {"temperature": 3, "seed": 1}, {"no_repeat_ngram": 2}]
)
def test_spans_survive_whatever_the_network_writes(toy, search):
    texts = [f"The dog sees {span}, the cat eats." for span in SPANS]
    for span, text in zip(SPANS, toy.translate(texts, to="es", lang="en", **search), strict=True):
        assert re.search(rf"(?<!\d){re.escape(span)}(?!\d)", text), text
    assert toy.translate(SPANS, to="es", lang="en", **search) == SPANS


def test_each_of_several_outputs_has_the_spans(toy):
    text = "The dog sees https://a.org and 47 and 47."
    for output in toy.translate(text, to="es", num_samples=4, lexicon_weight=0):
        assert (output.count("https://a.org"), output.count("47")) == (1, 2)


def test_a_lost_number_gets_a_stand_in_and_is_then_taken_out(scripted):
    read = []

    def without_numbers(source):
        read.append(source)
        return "El gato come pez."

    assert scripted(without_numbers)("The cat eats 45 fish.") == "El gato come 45 pez."
    assert read[0] == "The cat eats 45 fish."
    assert re.fullmatch(r"The cat eats (2|20|30|60) fish\.", read[1])
    assert read[2:] == ["The cat eats fish."]


def test_a_phrase_is_read_with_a_full_stop_and_written_without(scripted):
    translate = scripted(lambda source: f"[{source}] pez.")
    assert translate("The red fish") == "[The red fish.] pez"
    assert translate("The red fish!") == "[The red fish!] pez."


def test_a_stand_ins_ending_is_kept_on_a_name_but_not_on_a_link(scripted):
    translate = scripted(lambda source: re.sub("(Tom|Mary)", r"\1s", source))
    assert translate("The dog sees {name}.") == "The dog sees {name}s."
    assert translate("The dog sees www.a.org.") == "The dog sees www.a.org."


@pytest.mark.parametrize(
    ("text", "output", "translation"),
    [
        ("fish", "pez pez pez pez pez", "pez"),
        ("red fish!", "pez rojo pez rojo pez rojo", "pez rojo!"),
        ("red fish", "pez pez rojo", "pez pez rojo"),
        ("fish fish fish", "pez pez pez", "pez pez pez"),
    ],
)
def test_a_short_text_does_not_loop_without_a_lexicon(scripted, text, output, translation):
    assert scripted(lambda source: output)(text) == translation


def test_sentences_are_spaced_as_the_target_script_is(toy):
    assert passage_of(toy, "Tom eats. Tom runs.").joined(["一。", "二。"])[0] == "一。二。"
    assert passage_of(toy, "一。二。").joined(["One.", "Two."])[0] == "One. Two."


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith runs.", "It is 3.5 km to www.a.org.", "Why?"],
        ["We can't go.", "'Tis so."],
        ["Open Main.Java now."],
        ["ሰላም።", "नमस्ते।", "مرحبا؟", "a"],
    ],
)
def test_sentences_are_found(toy, sentences):
    passage = passage_of(toy, " ".join(sentences))
    assert [segment.typed for segment in passage.segments] == sentences


def test_a_long_sentence_is_cut_between_its_words_and_never_within_a_link(toy):
    link = "https://a.org/" + "b" * 300
    passage = passage_of(toy, f"the dog eats {link} " * 30)
    assert len(passage.segments) > 1
    assert passage.joined([segment.typed for segment in passage.segments])[0].count(link) == 30
    assert all(len(segment.ids) <= 45 for segment in passage.segments)


def test_a_model_of_paragraphs_gets_paragraphs(tmp_path):
    pairs = toy_pairs()
    paragraphs = [tuple(map(" ".join, zip(*pairs[n : n + 3], strict=True))) for n in range(200)]
    model = train_toy(tmp_path, paragraphs, max_update=1)
    paragraph = "The dog runs. The cat eats. Tom sleeps. The red bird jumps."
    assert len(model.translate(paragraph, to="es", details=True)["sentences"]) == 1
    assert len(passage_of(model, " ".join([paragraph] * 5)).segments) in range(4, 11)


def test_a_model_of_lower_cased_text_reads_capitals(tmp_path):
    model = train_toy(tmp_path, [(en.lower(), es.lower()) for en, es in toy_pairs()])
    assert model.translate("The dog sees Tom.", to="es") == "El perro ve Tom."


def test_as_is_gives_the_network_the_whole_input(scripted, toy):
    scripted(lambda source: f"[{source}]")
    text = "THE DOG. www.a.org\n<b>"
    assert toy.translate(text, to="es", as_is=True) == "[THE DOG. www.a.org <b>]"


def test_evaluate_reads_text_as_generate_does(toy):
    data = table("test.tsv", [("THE DOG RUNS. Tom sees €30.", "EL PERRO CORRE. Tom ve €30.")])
    assert toy.evaluate(data, to="es", metrics=["chrf"])["translation/en-es/chrf"] == 100


def test_a_kind_of_number_that_the_references_rewrite_is_left_to_the_model(tmp_path):
    def with_decimals(pairs):
        return [(en[:-1] + " 2.5 fish.", es[:-1] + " 2,5 pez.") for en, es in pairs]

    pairs = toy_pairs()
    valid = with_decimals(pairs[:32:2])
    model = train_toy(tmp_path, pairs + with_decimals(pairs[40:]), valid, directions=["en-es"])
    assert model.tasks["translation"].calibration["en-es"]["rewritten"] == ["0.0"]
    assert "2,5" in model.translate("The dog eats 2.5 fish.", lexicon_weight=0.9)
    assert "1,000" in model.translate("The dog eats 1,000 fish.", lexicon_weight=0)


@pytest.mark.parametrize(
    ("written", "translation"),
    [("20.30", "20.30"), ("20 y 30", "20 y 30"), ("tarde", "tarde"), ("20", "20,30")],
)
def test_a_rewritten_number_may_not_lose_digits(scripted, toy, monkeypatch, written, translation):
    monkeypatch.setattr(toy.tasks["translation"], "calibration", {"en-es": {"rewritten": ["0,0"]}})
    translate = scripted(lambda source: source.replace("20,30", written))
    assert translate("Tom eats 20,30 fish.") == f"Tom eats {translation} fish."


def test_what_is_no_text_gets_a_clear_error(toy):
    with pytest.raises(xlm.DataError, match="expected a string"):
        toy.translate(None)


def test_the_sources_names_and_numbers_are_spared_the_off_target_penalty(toy):
    translator = translator_of(toy)
    (segment,) = passage_of(toy, "The dog sees Theresa and 45 fish.").segments
    options = GenerateOptions(off_target_penalty=1)
    prompt = translator._prompt(segment, 0, ("en", "es"), options)
    assert set(prompt.spared) >= set(toy.tokenizer.encode("Theresa 45"))
    assert set(prompt.spared).isdisjoint(toy.tokenizer.encode("dog sees"))


# Files


def test_a_file_keeps_its_lines_and_has_one_direction(toy, cli):
    lines = ["The dog runs. Tom eats.", "", "  The cat eats.", "El perro", "The bird eats."]
    status, output, _ = cli(
        "generate",
        "--checkpoint",
        toy.path,
        "--input",
        write("a.txt", "\n".join(lines)),
        "--format",
        "jsonl",
    )
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [row["text"] for row in rows[:3]] == ["El perro corre. Tom come.", "", "  El gato come."]
    assert {row["to"] for row in rows if row["text"]} == {"es"}


def test_in_a_list_only_a_text_that_is_clearly_in_another_language_goes_the_other_way(toy):
    texts = ["El gato negro come.", "El perro rojo corre.", "Tom", "The black horse sleeps."]
    assert [row["to"] for row in toy.translate(texts, details=True)] == ["en", "en", "en", "es"]


# Confidence


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return train_toy(folder, valid=partly_unknown_pairs(), directions=["en-es"])


def test_each_sentence_has_a_confidence_that_was_fitted_on_validation(calibrated):
    row = xlm.load(calibrated.path).translate("The dog runs. The bear swims.", details=True)
    known, unknown = row["sentences"]
    assert row["text"][known["start"] : known["end"]] == "El perro corre."
    assert 0 <= unknown["confidence"] < 0.6 < known["confidence"] <= 1
    assert (known["doubtful"], unknown["doubtful"]) == (False, True)
    assert unknown["confidence"] < row["confidence"] < known["confidence"]


def test_without_a_fit_the_confidence_is_a_tokens_mean_probability(toy):
    row = toy.translate(
        "The dog runs.", to="es", lexicon_weight=0, max_new_tokens=3, min_new_tokens=3, details=True
    )
    assert row["confidence"] == pytest.approx(
        float(torch.tensor(row["log_probability"] / 4).exp()), abs=1e-4
    )

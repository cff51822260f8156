"""Text that is wrong in itself: a run stops and asks before any work."""

import json
import random
import shlex
from pathlib import Path

import pytest

import xlm
from tests.support import SPECK, options_of, read_rows, write
from xlm.sample import sample_pairs

PAIRS = sample_pairs(("en", "de"), 1001, seed=3)
ENGLISH = [english for english, _ in PAIRS[:1000]]
GERMAN = [german for _, german in PAIRS[:1000]]
SLIPPED = [german for _, german in PAIRS[:50] + PAIRS[51:]]
SHUFFLED = random.Random(0).sample(GERMAN, len(GERMAN))


def aligned(first, second, names=("t.en", "t.de"), languages="en,de"):
    paths = [write(names[0], "\n".join(first)), write(names[1], "\n".join(second))]
    return f"{languages}={','.join(paths)}"


def table(first, second, name="t.tsv", languages="en,de"):
    rows = [f"{left}\t{right}\n" for left, right in zip(first, second, strict=True)]
    return f"{languages}={write(name, ''.join(rows))}"


def set_up(train, task="translation", **flags):
    return options_of(**SPECK, task=task, train=train, **flags)


def question(train, **flags):
    with pytest.raises(xlm.DataError, match="--trust-data") as raised:
        set_up(train, **flags)
    assert not list(Path().glob("checkpoints/*.pt"))
    return str(raised.value)


# Slips


@pytest.mark.parametrize("files", [aligned, table])
def test_a_missing_line_is_asked_about(files):
    message = question(files(ENGLISH, SLIPPED))
    assert "out of step" in message
    line = int(message.partition("the first is line ")[2].partition(".")[0])
    assert line == pytest.approx(51, abs=5)


@pytest.mark.parametrize("german", [SHUFFLED, GERMAN[:300] + GERMAN[340:] + GERMAN[:40]])
def test_unrelated_sides_are_asked_about(german):
    assert "seem unrelated" in question(aligned(ENGLISH, german))


def test_slipped_validation_data_is_asked_about(corpus):
    assert "t.en" in question(corpus, valid=aligned(ENGLISH, SLIPPED))


def test_slipped_pairs_for_a_template_are_asked_about():
    flags = {"task": "prompted", "template": "translation"}
    assert "out of step" in question(aligned(ENGLISH, SLIPPED), **flags)


def test_a_slipped_file_is_not_hidden_by_sound_ones():
    slipped = table(ENGLISH[:150], SLIPPED[:150], "slipped.tsv")
    assert "slipped.tsv" in question([table(ENGLISH * 12, GERMAN * 12), slipped])


def test_a_slip_is_found_far_into_a_long_file(cli, monkeypatch):
    monkeypatch.setattr("xlm.check.alignment._BATCH_PAIRS", 300)
    monkeypatch.setattr("xlm.data.blocks.BLOCK_CHARACTERS", 5000)
    report = json.loads(cli("check", aligned(ENGLISH * 2, GERMAN + SLIPPED), "--json")[1])
    assert report["check/en-de/slipped_alignment"] == pytest.approx(950, abs=40)


def test_what_reads_no_pairs_or_no_translations_is_not_asked():
    assert set_up(aligned(ENGLISH, SLIPPED), task="masked").task == "masked"
    answers = aligned(ENGLISH, SHUFFLED, languages="question,answer")
    assert set_up(answers).task == "translation"
    assert set_up(table(ENGLISH, SHUFFLED, languages="src,tgt")).task == "translation"


def test_the_command_in_the_question_leaves_only_true_pairs(cli):
    mended_at_600 = [*SLIPPED[:599], "Eine Zeile zu viel.", *GERMAN[600:]]
    command = question(aligned(ENGLISH, mended_at_600)).split("`")[1]
    assert cli(*shlex.split(command)[1:])[0] == 0
    kept = read_rows("cleaned/clean.en", "cleaned/clean.de")
    assert set(kept) <= set(PAIRS) and len(kept) > 350
    assert set_up("en,de=cleaned/clean.en,cleaned/clean.de").task == "translation"


def test_trusted_data_trains_and_is_not_asked_about_on_resuming(train):
    slipped = aligned(ENGLISH[:200], SLIPPED[:200])
    train(task="translation", train=slipped, trust_data=True, max_update=1)
    resumed = {"re_training": "auto", "trust_data": False, "max_update": 2}
    assert xlm.train(**resumed).path.exists()
    aligned(ENGLISH[:300], SLIPPED[:300])
    with pytest.raises(xlm.DataError, match="out of step"):
        xlm.train(**resumed)


def test_evaluate_asks_too(models):
    model = models["translation"]
    slipped = aligned(ENGLISH[:200], SLIPPED[:200])
    with pytest.raises(xlm.DataError, match="out of step"):
        model.evaluate([slipped], metrics="loss")
    assert model.evaluate([slipped], metrics="loss", trust_data=True)


# Swaps


@pytest.mark.parametrize("files", [aligned, table])
def test_sides_in_each_others_language_are_asked_about(files):
    assert "Give it as de,en=" in question(files(GERMAN, ENGLISH))


def test_sides_in_each_others_script_are_asked_about():
    assert "swapped" in question(table(["Доброе утро."], ["Bom dia."], languages="pt,ru"))


def test_file_names_that_contradict_the_languages_are_asked_about():
    files = aligned(ENGLISH, GERMAN, names=("t.yo", "t.ha"), languages="ha,yo")
    assert "t.yo is read as ha" in question(files)
    assert "its name says yo-ha" in question(table(ENGLISH, GERMAN, "yo-ha.tsv", "ha,yo"))


def test_plain_texts_under_each_others_languages_are_asked_about():
    aligned(ENGLISH, GERMAN)
    assert "Give it as de=" in question(["en=t.de", "de=t.en"], task="masked")


def test_check_reports_a_swap_and_clean_asks_about_it(cli):
    swapped = table(GERMAN, ENGLISH)
    status, report, _ = cli("check", swapped)
    assert status == 0 and "! the sides of en,de=t.tsv seem swapped" in report
    assert cli("clean", swapped, "--output", "out")[0] == 2
    assert cli("clean", swapped, "--output", "out", "--trust-data")[0] == 0


def test_the_text_overrules_a_files_name():
    assert set_up(table(ENGLISH, GERMAN, "wmt.de-en.tsv")).task == "translation"


def test_validation_data_the_other_way_round_is_asked_about():
    training = table(ENGLISH[:900], GERMAN[:900], languages="ha,yo")
    backwards = table(GERMAN[900:], ENGLISH[900:], "v.tsv", "ha,yo")
    assert "v.tsv seem swapped" in question(training, valid=backwards)
    assert set_up(training, valid=backwards.replace("ha,yo", "yo,ha")).task == "translation"


def test_test_data_the_other_way_round_from_the_model_is_asked_about(train):
    model = train(task="translation", train=table(ENGLISH, GERMAN, "t.tsv", "ha,yo"), max_update=1)
    with pytest.raises(xlm.DataError, match="swapped"):
        model.evaluate([table(GERMAN[:50], ENGLISH[:50], "v.tsv", "ha,yo")], metrics="loss")


# Damage, markup and copies

FAULTS = {
    "another encoding": lambda text: f"{text} Grüße".encode().decode("cp1252"),
    "lost character": lambda text: text + "\ufffd",
    "tags or entities": lambda text: f"<p>{text}</p>",
    "subwords": lambda text: text.replace("e", "e@@ "),
    "just 'TODO'": lambda text: "TODO",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_much_of_a_file_is_asked_about_but_not_of_a_few_lines(fault):
    german = GERMAN[:200]
    german[::40] = map(FAULTS[fault], german[::40])
    assert set_up(aligned(ENGLISH[:200], german)).task == "translation"
    german[1::3] = map(FAULTS[fault], german[1::3])
    assert fault in question(aligned(ENGLISH[:200], german))


def test_copies_are_asked_about_unless_the_sides_are_of_one_language():
    half_copied = GERMAN[:100] + ENGLISH[100:200]
    assert "identical sides" in question(table(ENGLISH[:200], half_copied))
    assert set_up(table(ENGLISH[:200], half_copied, languages="src,tgt")).task == "translation"


def test_a_document_may_be_markup():
    path = write("a.html", "".join(f"<p>{text}</p>\n" for text in ENGLISH))
    assert "tags or entities" in question(path, task="causal")
    assert set_up(path, task="causal", lines="document").lines == "document"

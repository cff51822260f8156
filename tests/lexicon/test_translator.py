"""The lexicon in a run and in a model. The network is barely trained, so the lexicon shows."""

import csv
import logging
import shutil
from pathlib import Path

import pytest
import torch
from sacrebleu import corpus_bleu, corpus_chrf

import xlm
from tests.lexicon.test_counting import spanish
from tests.support import SPECK, write
from xlm.checkpoint import Checkpoint
from xlm.lexicon.learning import AlignedPairs
from xlm.lexicon.substitution import Substitution
from xlm.sample import sample_pairs
from xlm.tasks.translator import Translator

ONCE = ("The red squirrel eats.", "El ardilla rojo come.")
VALID = [("The green horse.", "El caballo verde."), ("The moth eats.", "El polilla come.")]


def table(path, pairs):
    return "en,es=" + write(path, "".join(f"{en}\t{es}\n" for en, es in pairs))


def train_on(folder, pairs, **options):
    defaults = SPECK | {"task": "translation", "max_update": 30, "savedir": folder / "run"}
    data = {"train": table(folder / "a.tsv", pairs), "valid": table(folder / "b.tsv", VALID)}
    return xlm.train(**defaults | data | options)


def words_of(model, **options):
    return {entry.source for entry in model.lexicon(**options)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_on(tmp_path_factory.mktemp("spanish"), spanish(ONCE))


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("The black cat jumps.", "El gato negro salta."),
        ("The squirrel sleeps.", "El ardilla duerme."),
        ("horse", "caballo"),
        ("The dog Zoë eats 47 fish.", "El perro Zoë come 47 pez."),
        ('The bird ("Ana") eats. The cat eats.', 'El pájaro ("Ana") come. El gato come.'),
        ("@ana 0800 11 11 11 11 https://a.org/b", "@ana 0800 11 11 11 11 https://a.org/b"),
        (", ".join(["cat eats", "dog runs"] * 12), ", ".join(["gato come", "perro corre"] * 12)),
    ],
    ids=["order", "seen once", "one word", "unseen", "marks", "repeats", "long"],
)
def test_what_counting_knows_is_translated(model, source, translation):
    assert model.translate(source, to="es", no_repeat_ngram=3) == translation


def test_both_directions_have_a_lexicon(model):
    assert model.translate("El gato negro salta.", to="en") == "The black cat jumps."


def test_a_weight_of_zero_is_the_network_alone(model, tmp_path):
    plain = train_on(tmp_path, spanish(ONCE), lexicon=False)
    sources = [source for source, _ in spanish()[:8]]
    alone = model.translate(sources, to="es", lexicon_weight=0)
    assert alone == plain.translate(sources, to="es")
    assert alone != model.translate(sources, to="es")
    with pytest.raises(xlm.XLMError, match="no lexicon for en-es"):
        plain.translate(sources, to="es", lexicon_weight=0.5)
    with pytest.raises(xlm.XLMError, match="no lexicon for en-es"):
        plain.lexicon()


@pytest.mark.parametrize("search", [{"beam": 1}, {"beam": 3}, {"temperature": 1, "seed": 1}])
def test_batching_changes_no_translation(model, search):
    sources = ["cat", "", "The red dog runs, the Zoë.", *(source for source, _ in spanish()[:5])]
    together = model.translate(sources, to="es", **search)
    assert together == model.translate(sources, to="es", batch_size=1, **search)


def test_validation_text_stays_out_of_the_lexicon(model, tmp_path):
    assert "moth" not in words_of(model)
    pairs = [(f"The w{n}x eats.", f"El v{n}y come.") for n in range(200)]
    held_out = train_on(tmp_path, pairs, valid=(), trust_data=True, max_update=1)
    assert len(words_of(held_out)) == 2 + 196


def test_evaluate_and_the_end_of_a_run_give_the_word_for_word_floor(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "xlm"):
        model = train_on(tmp_path, spanish(), calibrate=False)
    glosses = ["El verde caballo.", "El moth come."]
    references = [[reference for _, reference in VALID]]
    chrf = corpus_chrf(glosses, references).score
    bleu = corpus_bleu(glosses, references).score
    scores = model.evaluate(table("test.tsv", VALID), to="es", metrics=["floors"])
    assert scores["translation/en-es/chrf_word_for_word"] == pytest.approx(chrf)
    assert scores["translation/en-es/bleu_word_for_word"] == pytest.approx(bleu)
    assert f"word for word, {chrf:.1f} and {bleu:.1f}" in caplog.text


def test_calibration_gives_the_lexicon_what_the_network_has_not_learnt(tmp_path):
    pairs = sample_pairs(("en", "de"), 340, seed=3)
    data = {"train": table("c.tsv", pairs[40:]), "valid": table("d.tsv", pairs[:40])}
    model = train_on(tmp_path, [], **data, max_update=5, directions=["en-es"])
    assert model.tasks["translation"].calibration["en-es"]["lexicon_weight"] > 0
    scores = model.evaluate(data["valid"], metrics=["chrf", "floors", "length_ratio"])
    assert scores["translation/en-es/chrf"] > scores["translation/en-es/chrf_word_for_word"]
    assert 0.85 < scores["translation/en-es/length_ratio"] < 1.15


def test_decoded_rows_sets_how_many_pairs_choose_the_checkpoint_and_calibrate(
    tmp_path, monkeypatch
):
    sizes = []
    translated = Translator.translated

    def counted(self, requests, *arguments):
        sizes.append(len(requests))
        return translated(self, requests, *arguments)

    monkeypatch.setattr(Translator, "translated", counted)
    pairs = sample_pairs(("en", "de"), 384, seed=3)
    data = {"train": table("c.tsv", pairs[84:]), "valid": table("d.tsv", pairs[:84])}
    train_on(tmp_path, [], **data, max_update=1, directions=["en-es"], decoded_rows=21)
    assert sizes.count(21) == 1
    assert sizes.count(42) > 3


def test_the_command_writes_the_word_list(model, cli):
    assert cli("lexicon", model.path, "--output", "words.tsv")[0] == 0
    with Path("words.tsv").open(encoding="utf-8", newline="") as file:
        rows = {row["source"]: row for row in csv.DictReader(file, delimiter="\t")}
    assert rows["bird"]["target"] == "pájaro"
    assert 0.9 < float(rows["bird"]["probability"]) <= 1
    assert float(rows["bird"]["count"]) == pytest.approx(32, rel=0.1)
    assert "\nperro\tdog\t" in cli("lexicon", model.path, "--to", "en")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "words.csv"], "name it .tsv"),
        (["--to", "fr"], "fr"),
        (["--lang", "en", "--to", "en"], "translates only"),
    ],
)
def test_the_command_refuses(model, cli, flags, message):
    status, output, error = cli("lexicon", model.path, *flags)
    assert (status, output) == (2, "")
    assert message in error


def test_the_word_list_has_no_formula_and_replaces_no_data(cli, tmp_path):
    model = train_on(tmp_path, spanish(("The @cmd eats.", "El @cmd come.")), max_update=1)
    assert "\n @cmd\t @cmd\t" in cli("lexicon", model.path)[1]
    status, _, error = cli("lexicon", model.path, "--output", "a.tsv")
    assert status == 2
    assert "trained or validated on" in error


def test_no_entry_of_a_dictionary_is_held_out(tmp_path):
    entries = [(f"w{a}{b}x", f"v{b}{a}y") for a in "aeioumnrst" for b in "bcdfghjklp"]
    data = [table("pairs.tsv", spanish()), table("words.tsv", entries)]
    model = train_on(tmp_path, [], train=data, valid=(), max_update=1)
    assert model.translate([word for word, _ in entries], to="es") == [v for _, v in entries]


def test_a_large_corpus_is_sampled_and_still_gets_the_weight_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("xlm.training.lexicons.MOST_CELLS", 3000)
    model = train_on(tmp_path, spanish(), max_update=1)
    counts = model.tasks["translation"].lexicons["en-es"].counts
    assert sum(counts.occurrences.values()) < 720 / 3
    assert counts.corpus_words == pytest.approx(720, rel=0.1)


def test_init_keeps_the_earlier_words(model, tmp_path):
    pairs = [*spanish()[:20], ("The red owl eats.", "El búho rojo come.")]
    data = {"train": table("c.tsv", pairs), "valid": table("d.tsv", VALID)}
    tuned = xlm.train(init=model.path, max_update=1, **data)
    assert words_of(tuned) >= {"owl", "squirrel"}


def test_resuming_keeps_the_lexicon_or_counts_it_again_from_changed_data(tmp_path):
    first = train_on(tmp_path, spanish(ONCE), max_update=2)
    entries = first.lexicon()
    assert xlm.train(re_training="run", max_update=3).lexicon() == entries
    table("a.tsv", spanish(("The owl eats.", "El búho come.")))
    xlm.train(re_training="run", max_update=4)
    words = words_of(xlm.load("run/checkpoint_last.pt"))
    assert "owl" in words
    assert "squirrel" not in words


def test_an_adapters_file_has_its_lexicon(tmp_path):
    base = train_on(tmp_path, spanish(), max_update=1, lexicon=False)
    shutil.copy(base.path, "base.pt")
    data = {"train": table("c.tsv", spanish(ONCE)), "valid": table("d.tsv", VALID)}
    tuned = xlm.train(init="base.pt", adapter="es", max_update=1, **data)
    tuned.export("es.adapter", as_="adapter")
    assert xlm.load("base.pt").translate("squirrel", to="es", adapter="es.adapter") == "ardilla"


def test_an_adapter_has_the_words_of_its_base_and_not_of_another_adapter(model, tmp_path):
    def tuned(init, name, pair):
        data = {"train": table("c.tsv", [*spanish()[:20], pair]), "valid": table("d.tsv", VALID)}
        return xlm.train(init=init.path, adapter=name, max_update=1, savedir=name, **data)

    first = tuned(model, "first", ("The owl eats.", "El búho come."))
    second = tuned(first, "second", ("The hen eats.", "El gallina come."))
    assert words_of(second) & {"squirrel", "owl", "hen"} == {"squirrel", "hen"}
    assert words_of(second, adapter="first") & {"squirrel", "owl", "hen"} == {"squirrel", "owl"}


def test_a_teacher_does_not_rewrite_the_dictionary(model, tmp_path):
    data = [table("pairs.tsv", spanish()), table("words.tsv", [("owl", "búho"), ("hen", "ave")])]
    options = {"teacher": model.path, "directions": ["en-es"], "max_update": 1}
    assert train_on(tmp_path, [], train=data, **options).translate("owl") == "búho"


def test_going_on_with_plain_text_keeps_the_lexicons(model):
    texts = []
    for language, lines in zip(("en", "es"), zip(*spanish(), strict=True), strict=True):
        lines = lines[::2] if language == "en" else lines[1::2]
        texts.append(f"{language}=" + write(f"plain.{language}", "\n".join(lines)))
    tuned = xlm.train(init=model.path, task="backtranslation", train=texts, max_update=1)
    assert tuned.translate("ardilla", to="en") == "squirrel"


def test_an_unknown_token_is_no_word(tmp_path):
    model = train_on(tmp_path, spanish(ONCE), tokenizer="word", min_freq=2, max_update=1)
    assert not any("unk" in entry.source + entry.target for entry in model.lexicon())


def test_back_translation_writes_its_sources_with_the_lexicon(tmp_path):
    plain = "es=" + write("plain.txt", "El gato negro salta.\nEl pez verde come.\n" * 5)
    options = SPECK | {"task": "translation+backtranslation", "max_update": 1}
    trainer = xlm.Trainer(**options, train=[table("a.tsv", spanish()), plain])
    trainer.close()
    task = trainer.network.by_name["backtranslation"]
    lines = torch.tensor([task.tokenizer.encode("El gato negro salta.")])
    (source,) = task._back_translate(lines, ("es", "en"))
    assert task.tokenizer.decode(source) == "The black cat jumps."


# --substitution-share


def numbered_pairs():
    return [(f"We see w{n}x and w{n + 1}x.", f"Vemos v{n}y con v{n + 1}y.") for n in range(100)]


def test_substitution_replaces_a_word_and_its_translation_together():
    pairs = numbered_pairs()
    tokenizer = xlm.Tokenizer.learn([text for pair in pairs for text in pair], size=300)
    substitution = Substitution(AlignedPairs.of(pairs), tokenizer, share=1, longest=(99, 99))
    sides = []
    for texts in zip(*pairs, strict=True):
        rows = [torch.tensor(tokenizer.encode(text)) for text in texts]
        sides.append(torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.pad_id))
    changed = substitution(sides, torch.Generator().manual_seed(0))
    sources, targets = (tokenizer.decode_rows(side.tolist()) for side in changed)

    assert 30 < len(set(sources) - {source for source, _ in pairs}) < 90
    for source, target in zip(sources, targets, strict=True):
        expected = source.replace("We see", "Vemos").replace("and", "con")
        assert target == expected.replace("w", "v").replace("x", "y")

    too_tight = Substitution(AlignedPairs.of(pairs), tokenizer, share=1, longest=(2, 2))
    assert all(map(torch.equal, too_tight(sides, torch.Generator()), sides))


def test_a_run_with_substitution_differs_and_resumes_exactly(tmp_path):
    def weights(name, **options):
        train_on(tmp_path, numbered_pairs(), savedir=name, max_update=6, trust_data=True, **options)
        return Checkpoint.find(name, latest=True).state["weights"]

    def are_equal(first, second):
        return all(torch.equal(first[name], second[name]) for name in first)

    whole = weights("whole", substitution_share=1)
    assert not are_equal(whole, weights("none", substitution_share=0))
    weights("paused", substitution_share=1, stop_after=3)
    xlm.train(re_training="paused")
    assert are_equal(whole, Checkpoint.find("paused", latest=True).state["weights"])

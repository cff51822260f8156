"""Lengths follow the data. Past the model's context, text is read in parts or the command asks."""

import numpy as np
import pytest

import xlm
from tests.support import SPECK, options_of, write

SENTENCE = "The dog sees the cat."


def pair_file(rows, name="pairs.tsv"):
    return "en,de=" + write(name, "".join(f"{en}\t{de}\n" for en, de in rows))


def paragraphs(pairs, count, sentences):
    rows = []
    for start in range(count):
        sources, targets = zip(*pairs[start : start + sentences], strict=True)
        rows.append((" ".join(sources), " ".join(targets)))
    return rows


def translator_options(rows, **flags):
    sizes = {name: value for name, value in SPECK.items() if name != "batch_tokens"}
    return options_of(**sizes | {"task": "translation", "train": pair_file(rows)} | flags)


def test_the_limits_follow_pairs_of_paragraphs(pairs, caplog):
    caplog.set_level("INFO", "xlm")
    options = translator_options(paragraphs(pairs, 90, 30) + pairs[150:160])
    assert options.src_maxlen == options.tgt_maxlen > 256
    assert options.target_position == 2 * options.src_maxlen
    assert options.batch_tokens > 1024
    assert "over --src-maxlen" not in caplog.text


def test_one_long_pair_among_sentences_moves_nothing(pairs):
    options = translator_options(pairs + paragraphs(pairs, 1, 30))
    assert (options.src_maxlen, options.tgt_maxlen) == (256, 256)
    assert (options.target_position, options.batch_tokens) == (512, 1024)
    assert options.longest_ratio is None


@pytest.mark.parametrize("flags", [{"translate_share": 0}, {"architecture": "bert"}])
def test_the_limits_follow_the_pairs_in_other_models(pairs, flags):
    assert translator_options(paragraphs(pairs, 20, 30), **flags).src_maxlen > 256


def test_the_limits_outgrow_those_of_init(models, pairs):
    data = pair_file(paragraphs(pairs, 20, 30))
    options = options_of(init=models["translation"].path, train=data)
    assert options.src_maxlen > 256
    assert options.target_position == 512  # where it has learnt to write


def test_a_presets_limit_asks_before_it_loses_many_pairs_and_a_typed_one_does_not(pairs):
    rows = pairs[:50] + paragraphs(pairs, 20, 20)
    with pytest.raises(xlm.DataError, match=r"too long.*--src-maxlen 128 --tgt-maxlen 128"):
        translator_options(rows, preset="xlm-paper")
    options = translator_options(rows, preset="xlm-paper", src_maxlen=128, tgt_maxlen=128)
    assert options.src_maxlen == 128


def test_pairs_beyond_a_models_positions_are_asked_about(train, pairs):
    model = train(task="translation", architecture="bert", max_update=1)
    data = pair_file(pairs[:50] + paragraphs(pairs, 20, 30))
    with pytest.raises(xlm.DataError, match="reads 512 tokens at once"):
        options_of(init=model.path, train=data, savedir="tuned")
    with pytest.raises(xlm.DataError, match="would flatter"):
        model.evaluate(data, metrics=["loss"])
    assert model.evaluate(data, metrics=["retrieval"])["retrieval/en-de/chance"] < 1 / 60


def test_the_loss_of_evaluate_takes_pairs_longer_than_trainings(models, pairs):
    model = models["translation"]
    long = paragraphs(pairs, 1, 30)
    without = model.evaluate(pair_file(pairs[:5]), metrics=["loss"])
    with_long = model.evaluate(pair_file(pairs[:5] + long, "more.tsv"), metrics=["loss"])
    assert with_long["loss"] != without["loss"]


def test_a_translation_may_be_as_long_as_the_targets_in_training(train, pairs):
    rows = [(en, " ".join([de] * 8)) for en, de in pairs]
    # Random weights never end a text, while counted ones know how common its end is.
    flags = {"max_update": 1, "calibrate": False, "count_init": False}
    model = train(task="translation", train=pair_file(rows), **flags)
    assert model.tasks["translation"].options.longest_ratio > 8
    source_tokens = len(model.tokenizer.encode(SENTENCE))
    untrained = model.translate(SENTENCE, to="de", beam=1, lexicon_weight=0)
    assert len(model.tokenizer.encode(untrained)) > 3 * source_tokens + 10


@pytest.mark.parametrize("ending", [".", ""])
def test_every_part_of_an_overlong_source_is_translated(models, ending):
    model = models["translation"]
    settings = {"lang": "en", "to": "de", "beam": 1, "max_length_ratio": 0.1}
    sentence = SENTENCE.replace(".", ending)
    translation = model.translate(" ".join([sentence] * 300), **settings)
    if ending:
        assert translation == " ".join([model.translate(sentence, **settings)] * 300)
    else:
        assert translation.strip()


def test_records_are_read_whole(train, pairs):
    text = write("a.txt", "".join(f"{en}\n" for en, _ in paragraphs(pairs, 40, 15)))
    sizes = {name: value for name, value in SPECK.items() if name != "bptt_len"}
    assert options_of(**sizes, train=text, lines="records").bptt_len > 128
    assert options_of(**sizes, train=text, lines="records", bptt_len=16).bptt_len == 16
    assert options_of(**sizes, train=text).bptt_len == 128


@pytest.mark.parametrize("task", ["causal", "masked", "translation"])
def test_the_end_of_a_long_document_counts_in_its_vector(models, task):
    start = f"{SENTENCE} " * 200
    first, second = models[task].embed([start + "The bird sings. " * 50, start + "A man. " * 50])
    assert not np.allclose(first, second, atol=1e-3)


def test_a_long_documents_vector_is_the_mean_of_its_windows(encoder):
    window = " ".join(["the"] * 25)
    other = " ".join(["a"] * 25)
    assert len(encoder.tokenizer.encode(f"{window} {other}")) == 50
    whole, first, second = encoder.embed([f"{window} {other}", window, other])
    np.testing.assert_allclose(whole, (first + second) / 2, atol=1e-5)

import json
import math
import statistics
from pathlib import Path

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

import xlm
from tests.support import metrics_of, same_weights, state_of, write
from xlm.sample import sample_pairs

TRANSLATIONS = dict(sample_pairs(("en", "de"), 40, seed=11))  # no English sentence comes twice
ENGLISH = list(TRANSLATIONS)
GERMAN = list(TRANSLATIONS.values())


@pytest.fixture
def files():
    return [write("test.en", "\n".join(ENGLISH) + "\n"), write("test.de", "\n".join(GERMAN) + "\n")]


def write_pairs(path, sources, targets):
    lines = [f"{source}\t{target}\n" for source, target in zip(sources, targets, strict=True)]
    return write(path, "".join(lines))


def cosines_of_embeddings(model, **options):
    """Return [English sentences, German sentences], by the model's public `embed`."""
    english = torch.from_numpy(model.embed(ENGLISH, lang="en", **options))
    german = torch.from_numpy(model.embed(GERMAN, lang="de", **options))
    return F.normalize(english) @ F.normalize(german).T


# What the scores are


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_bits_per_byte_are_the_texts_whole_loss_over_its_bytes(train, kind):
    model = train(tokenizer=kind, max_update=3)
    line = "Der Hund schläft."
    scores = model.evaluate("de=" + write("one.txt", line + "\n"))
    score = model.score(line)
    bits = -score.log_probability / math.log(2)
    size = Path("one.txt").stat().st_size
    # Both sum some 20 losses in float32, but in different orders. Perplexity exponentiates that.
    assert scores["causal/de/bits_per_byte"] == pytest.approx(bits / size, rel=1e-5)
    assert scores["causal/de/perplexity"] == pytest.approx(score.perplexity, rel=1e-5)


@torch.no_grad()
def test_masked_accuracy_counts_the_likeliest_tokens(models):
    tokenizer = models["masked"].tokenizer
    task = models["masked"].tasks["masked"]
    ids = torch.tensor([[*tokenizer.encode(" ".join(ENGLISH[:3])), tokenizer.eos_id]])
    (batch,) = task.batches([ids], ["en"], torch.Generator().manual_seed(0))
    likeliest = task(batch.tokens).argmax(-1)
    # The model is barely trained, so every other target is set to its prediction.
    batch.targets[0, ::2] = likeliest[0, ::2]
    (loss,) = task.losses(batch).values()
    assert loss.counts["correct"] == (likeliest == batch.targets).sum()
    assert 0 < loss.counts["correct"] < loss.count


@pytest.mark.parametrize("batch_size", [3, 64])
def test_it_gives_what_validation_gave_at_any_batch_size(train, files, batch_size):
    model = train(task="causal+masked+translation", valid=files, max_update=5, best_metric="loss")
    logged = {}
    for name, score in metrics_of("checkpoints")[-1].items():
        if name.startswith("valid/"):
            logged[name.removeprefix("valid/")] = score
    assert {"tlm/en-de/gain", "retrieval/de-en/accuracy@1", "masked/de/accuracy"} < logged.keys()

    metrics = ["loss", "perplexity", "bits_per_byte", "accuracy", "retrieval", "gain"]
    scores = model.evaluate(files, batch_size=batch_size, metrics=metrics)
    # Other batches round float32 differently. The gain is a small difference of two such losses.
    assert scores == pytest.approx(logged, rel=1e-4, abs=1e-5)


def test_bleu_and_chrf_are_sacrebleus_with_its_signature(models, files, cli):
    model = models["translation"]
    translations = model.translate(ENGLISH, to="de", beam=2)
    bleu = sacrebleu.BLEU()
    chrf = sacrebleu.CHRF()
    expected = {
        "translation/en-de/bleu": bleu.corpus_score(translations, [GERMAN]).score,
        "translation/en-de/bleu_signature": str(bleu.get_signature()),
        "translation/en-de/chrf": chrf.corpus_score(translations, [GERMAN]).score,
        "translation/en-de/chrf_signature": str(chrf.get_signature()),
    }
    assert expected["translation/en-de/chrf"] > 0

    command = ["evaluate", model.path, "--data", *files, "--to", "de", "--beam", 2]
    _, output, _ = cli(*command, "--metrics", "bleu", "chrf", "--json")
    assert json.loads(output) == expected
    _, output, _ = cli(*command)
    assert "bleu: nrefs:1|case:mixed" in output and "chance 2.5%" in output


@pytest.mark.parametrize("center", [True, False])
def test_retrieval_is_that_of_the_embeddings_at_every_layer(models, center):
    model = models["translation"]
    with_repeats = write_pairs("pairs.tsv", ENGLISH + ENGLISH[:5], GERMAN + GERMAN[:5])
    scores = model.evaluate(f"en,de={with_repeats}", metrics="retrieval", center=center)

    rows = torch.arange(len(ENGLISH))
    expected = {"retrieval/en-de/chance": 1 / len(rows), "retrieval/de-en/chance": 1 / len(rows)}
    for layer in range(3):
        cosines = cosines_of_embeddings(model, layer=layer, center=center)
        for direction, axis in (("en-de", 1), ("de-en", 0)):
            hits = int((cosines.argmax(axis) == rows).sum())
            expected[f"retrieval/{direction}/accuracy@{layer}"] = hits / len(rows)
    assert scores == expected


def test_text_in_files_of_one_stem_need_not_be_aligned(models, files):
    write("test.de", "\n".join(GERMAN[:9]))
    scores = models["causal"].evaluate(files)
    assert "causal/de/loss" in scores
    assert not any("retrieval" in name for name in scores)


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("causal", ["--metrics", "bleu"], "no bleu on that data: it takes a model that translates"),
        ("causal", ["--metrics", "gain"], "a model that fills masks"),
        ("causal", ["--metrics", "meteor"], "must be one of loss, "),
        ("translation", ["--to", "fr"], "this model knows en, de"),
    ],
)
def test_a_score_that_cannot_be_had_is_named(models, files, cli, task, flags, message):
    status, _, error = cli("evaluate", models[task].path, "--data", *files, *flags)
    assert status == 2 and message in error


# What aligns two languages


@pytest.mark.slow
def test_only_true_translations_teach_a_gain_and_the_contrastive_term_aligns(train):
    # A sentence is four random letters. Its translation doubles each, and reverses their order.
    alphabet = "abcdefghijklmnopqrstuvwx"
    draws = torch.randint(len(alphabet), (700, 4), generator=torch.Generator().manual_seed(0))
    sources = []
    targets = []
    for row in draws.tolist():
        letters = [alphabet[index] for index in row]
        sources.append(" ".join(letters))
        targets.append(" ".join(letter + letter for letter in reversed(letters)))
    valid = "aa,bb=" + write_pairs("valid.tsv", sources[600:], targets[600:])

    def scores_after_training(translations, **options):
        model = train(
            task="translation",
            train=["aa,bb=" + write_pairs("train.tsv", sources[:600], translations)],
            valid=valid,
            tokenizer="word",
            translate_share=0,
            mask_rate=0.25,
            dropout=0,
            embed_dim=32,
            heads=4,
            layers=2,
            max_update=250,
            batch_tokens=320,
            show_samples=0,
            **options,
        )
        return model.evaluate(valid)

    off_by_one = scores_after_training(targets[1:601])
    assert abs(off_by_one["tlm/aa-bb/gain"]) < 0.2
    assert off_by_one["retrieval/aa-bb/accuracy@2"] < 0.1

    aligned = scores_after_training(targets[:600], contrastive=2)
    assert aligned["tlm/aa-bb/gain"] > 0.5
    assert aligned["retrieval/aa-bb/accuracy@2"] > 0.8


@pytest.mark.parametrize("origin", ["ours", "lang-embed", "bert"])
def test_the_contrastive_term_is_that_of_the_sentences_read_alone(train, published, corpus, origin):
    flags = {"task": "translation", "max_update": 2}
    if origin == "bert":
        model = xlm.train(**flags, init=published("bert"), train=corpus, batch_tokens=128)
    else:
        model = train(**flags, lang_embed=origin == "lang-embed")
    task = model.tasks["translation"]
    english = [model.tokenizer.encode(text) for text in ENGLISH]
    german = [model.tokenizer.encode(text) for text in GERMAN]
    pad_id = model.tokenizer.pad_id
    (sides,) = xlm.BucketIterator(english, german, batch_size=len(english), pad_id=pad_id)

    # Some updates have a second batch, which is the contrastive one.
    task.train()
    rng = torch.Generator().manual_seed(0)
    updates = [task.batches(sides, ["en", "de"], rng) for _ in range(100)]
    assert 0.1 < statistics.fmean(len(batches) == 2 for batches in updates) < 0.35
    _, batch = max(updates, key=len)
    # Its rows are each other's negatives, so it is never split.
    assert len(batch.split(3)) == 1

    task.eval()
    logits = cosines_of_embeddings(model) / 0.05
    expected = -(logits.log_softmax(0).trace() + logits.log_softmax(1).trace())
    # The temperature multiplies float32's rounding of the cosines by 20.
    torch.testing.assert_close(task.losses(batch)[batch.name].logged, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("share", [0, 1])
def test_pure_tlm_and_plain_translation_have_no_contrastive_term(train, share):
    train(task="translation", translate_share=share, max_epoch=2)
    assert "contrastive" not in Path("checkpoints/metrics.jsonl").read_text()


# Scores during training


@pytest.mark.parametrize("score", ["retrieval/en-de/accuracy@1", "translation/de-en/chrf"])
def test_any_score_can_choose_the_best_checkpoint(train, score, caplog):
    with caplog.at_level("INFO"):
        train(task="translation", max_update=24, valid_updates=4, best_metric=score)
    rows = [row for row in metrics_of("checkpoints") if "valid/loss" in row]
    best = max(rows, key=lambda row: row[f"valid/{score}"])
    ties = [row["update"] for row in rows if row[f"valid/{score}"] == best[f"valid/{score}"]]
    assert state_of("checkpoints/checkpoint_best.pt")["iteration"] in ties
    if score.endswith("chrf"):
        assert f"chrF: de-en {best[f'valid/{score}']:.3f}" in caplog.text


def test_samples_are_printed_and_change_nothing(train, caplog):
    flags = {"task": "causal+masked+translation", "max_update": 6, "valid_updates": 2}
    with caplog.at_level("INFO"):
        train(**flags, show_samples=5, savedir="shown")
    assert caplog.text.count("  →  ") == 3 * 5
    assert "retrieval: de-en" in caplog.text

    train(**flags, show_samples=0, savedir="silent")
    assert same_weights("shown", "silent")
    assert not Path("silent/samples.json").exists()


@pytest.mark.parametrize("count", [0, 1])
def test_validation_can_leave_the_pairs_out(train, count):
    train(task="translation", max_update=1, valid_pairs=count)
    assert not any("retrieval" in name for name in metrics_of("checkpoints")[-1])


def test_long_sentences_at_the_top_do_not_hide_the_deciding_score(train):
    sources = [f"{number} " + "word " * 300 for number in range(3)] + ENGLISH[:5]
    targets = ["Wort " * 300] * 3 + GERMAN[:5]
    valid = "en,de=" + write_pairs("valid.tsv", sources, targets)
    score = "translation/en-de/chrf"
    train(task="translation", max_update=1, valid=valid, best_metric=score)
    assert f"valid/{score}" in metrics_of("checkpoints")[-1]

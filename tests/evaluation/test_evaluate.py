import json
import math
import statistics

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

import xlm
from tests.support import metrics_of, same_weights, state_of, write
from xlm.sample import sample_pairs

TEST = list(dict(sample_pairs(("en", "de"), 40, seed=11)).items())
ENGLISH, GERMAN = map(list, zip(*TEST, strict=True))


@pytest.fixture
def files():
    return [
        write(f"test.{n}", "\n".join(side) + "\n") for n, side in (("en", ENGLISH), ("de", GERMAN))
    ]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_bits_per_byte_are_the_texts_whole_loss_over_its_bytes(train, kind):
    model, line = train(tokenizer=kind, max_update=3), "Der Hund schläft."
    scores = model.evaluate("de=" + write("one.txt", line + "\n"))
    bits = -model.score(line).log_probability / math.log(2)
    assert scores["causal/de/bits_per_byte"] == pytest.approx(bits / (len(line.encode()) + 1))
    assert scores["causal/de/perplexity"] == pytest.approx(model.score(line).perplexity)


def test_masked_accuracy_counts_the_likeliest_tokens(models):
    model, task = models["masked"], models["masked"].tasks["masked"]
    line = " ".join(ENGLISH[:3])
    ids = torch.tensor([[*model.tokenizer.encode(line), model.tokenizer.eos_id]])
    (batch,) = task.batches([ids], ["en"], torch.Generator().manual_seed(0))
    batch.targets[0, ::2] = task(batch.tokens).argmax(-1)[0, ::2]
    wanted = batch.targets >= 0
    with torch.no_grad():
        (loss,) = task.losses(batch).values()
    assert loss.counts["correct"] == (task(batch.tokens).argmax(-1) == batch.targets)[wanted].sum()
    assert 0 < loss.counts["correct"] < loss.count


def test_it_gives_what_validation_gave_at_any_batch_size(train, files):
    model = train(task="causal+masked+translation", valid=files, max_update=5, best_metric="loss")
    logged = {n[6:]: v for n, v in metrics_of("checkpoints")[-1].items() if n.startswith("valid/")}
    assert {"tlm/en-de/gain", "retrieval/de-en/accuracy@1", "masked/de/accuracy"} < logged.keys()
    metrics = ["loss", "perplexity", "bits_per_byte", "accuracy", "retrieval", "gain"]
    for size in (3, 64):
        scores = model.evaluate(files, batch_size=size, metrics=metrics)
        assert scores == pytest.approx(logged, rel=1e-4, abs=1e-5)


def test_bleu_and_chrf_are_sacrebleus_with_its_signature(models, files, cli):
    model = models["translation"]
    command = ["evaluate", model.path, "--data", *files, "--to", "de", "--beam", 2]
    scores = json.loads(cli(*command, "--metrics", "bleu", "chrf", "--json")[1])
    written, bleu = model.translate(ENGLISH, to="de", beam=2), sacrebleu.BLEU()
    assert scores.pop("translation/en-de/bleu") == bleu.corpus_score(written, [GERMAN]).score
    assert (
        scores.pop("translation/en-de/chrf") == sacrebleu.corpus_chrf(written, [GERMAN]).score > 0
    )
    assert scores.pop("translation/en-de/bleu_signature") == str(bleu.get_signature())
    assert list(scores) == ["translation/en-de/chrf_signature"]
    status, shown, _ = cli(*command)
    assert status == 0 and "bleu: nrefs:1|case:mixed" in shown and "chance 2.5%" in shown


@pytest.mark.parametrize("center", [True, False])
def test_retrieval_is_that_of_the_embeddings_at_every_layer(models, center):
    model = models["translation"]
    repeating = "en,de=" + write("pairs.tsv", "\n".join(map("\t".join, TEST + TEST[:5])))
    scores = model.evaluate(repeating, metrics="retrieval", center=center)
    assert len(scores) == 2 * 4 and scores["retrieval/de-en/chance"] == 1 / len(TEST)
    for layer in range(3):
        vectors = (
            torch.from_numpy(model.embed(side, layer=layer, center=center, lang=name))
            for name, side in (("en", ENGLISH), ("de", GERMAN))
        )
        english, german = map(F.normalize, vectors)
        for name, axis in (("en-de", 1), ("de-en", 0)):
            hits = (english @ german.T).argmax(axis) == torch.arange(len(TEST))
            assert scores[f"retrieval/{name}/accuracy@{layer}"] == pytest.approx(
                hits.float().mean()
            )


def test_only_true_translations_teach_a_gain_and_the_contrastive_term_aligns(train):
    letters = "abcdefghijklmnopqrstuvwx"
    draws = torch.randint(len(letters), (700, 4), generator=torch.Generator().manual_seed(0))
    words = [" ".join(letters[i] for i in row) for row in draws.tolist()]
    flags = {"task": "translation", "tokenizer": "word", "translate_share": 0, "dropout": 0}
    flags |= {"embed_dim": 32, "heads": 4, "layers": 2, "max_update": 250, "batch_tokens": 320}
    flags |= {"mask_rate": 0.25}

    def scores_after(shift, **more):
        ciphers = [" ".join(2 * each for each in line.split()[::-1]) for line in words]
        rows = zip(words[:600], ciphers[shift:], strict=False)
        data = "aa,bb=" + write("train.tsv", "\n".join(map("\t".join, rows)))
        test = zip(words[600:], ciphers[600:], strict=True)
        valid = "aa,bb=" + write("valid.tsv", "\n".join(map("\t".join, test)))
        return train(**flags | more, train=[data], valid=valid, show_samples=0).evaluate(valid)

    shuffled, aligned = scores_after(1), scores_after(0, contrastive=2)
    assert abs(shuffled["tlm/aa-bb/gain"]) < 0.2 and aligned["tlm/aa-bb/gain"] > 0.5
    assert (
        shuffled["retrieval/aa-bb/accuracy@2"] < 0.1 < 0.8 < aligned["retrieval/aa-bb/accuracy@2"]
    )


@pytest.mark.parametrize("origin", ["ours", "lang-embed", "bert"])
def test_the_contrastive_term_is_that_of_the_sentences_read_alone(train, published, corpus, origin):
    flags = {"task": "translation", "max_update": 2}
    if origin == "bert":
        model = xlm.train(**flags, init=published("bert"), train=corpus, batch_tokens=128)
    else:
        model = train(**flags, lang_embed=origin != "ours")
    task, rng = model.tasks["translation"], torch.Generator().manual_seed(0)
    encoded = ([model.tokenizer.encode(text) for text in side] for side in (ENGLISH, GERMAN))
    (sides,) = xlm.BucketIterator(*encoded, batch_size=len(TEST), pad_id=model.tokenizer.pad_id)
    updates = [task.train().batches(sides, ["en", "de"], rng) for _ in range(100)]
    assert 0.1 < statistics.fmean(map(len, updates)) - 1 < 0.35
    _, batch = max(updates, key=len)
    assert len(batch.split(3)) == 1
    task.eval()
    english, german = (
        F.normalize(torch.from_numpy(model.embed(side, lang=name)))
        for name, side in (("en", ENGLISH), ("de", GERMAN))
    )
    scores = english @ german.T / 0.05
    expected = -(scores.log_softmax(0).trace() + scores.log_softmax(1).trace())
    torch.testing.assert_close(task.losses(batch)[batch.name].logged, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("share", [0, 1])
def test_pure_tlm_and_plain_translation_have_no_contrastive_term(train, share):
    train(task="translation", translate_share=share, max_epoch=2)
    assert not [name for row in metrics_of("checkpoints") for name in row if "contrastive" in name]


@pytest.mark.parametrize("score", ["retrieval/en-de/accuracy@1", "translation/de-en/chrf"])
def test_any_score_can_choose_the_best_checkpoint(train, score, caplog):
    with caplog.at_level("INFO"):
        train(task="translation", max_update=24, valid_updates=4, best_metric=score)
    rows = [row for row in metrics_of("checkpoints") if "valid/loss" in row]
    best = max(rows, key=lambda row: row[f"valid/{score}"])
    assert state_of("checkpoints/checkpoint_best.pt")["iteration"] == best["update"]
    if score.endswith("chrf"):
        assert f"chrF: de-en {best[f'valid/{score}']:.3f}" in caplog.text


def test_samples_are_printed_and_change_nothing(train, caplog):
    flags = {"task": "causal+masked+translation", "max_update": 6, "valid_updates": 2}
    with caplog.at_level("INFO"):
        train(**flags, show_samples=5, savedir="shown")
    assert caplog.text.count("  →  ") == 3 * 5 and "retrieval: de-en" in caplog.text
    model = train(**flags, show_samples=0)
    assert (
        same_weights("shown", "checkpoints") and not (model.path.parent / "samples.json").exists()
    )


def test_text_in_files_of_one_stem_need_not_be_aligned(models, files):
    write("test.de", "\n".join(GERMAN[:9]))
    scores = models["causal"].evaluate(files)
    assert "causal/de/loss" in scores and not [name for name in scores if "retrieval" in name]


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


@pytest.mark.parametrize("count", [0, 1])
def test_validation_can_leave_the_pairs_out(train, count):
    train(task="translation", max_update=1, valid_pairs=count)
    assert not [name for name in metrics_of("checkpoints")[-1] if "retrieval" in name]


def test_long_sentences_at_the_top_do_not_hide_the_deciding_score(train, pairs):
    rows = [("word " * 300, "Wort " * 300)] * 3 + pairs[:5]
    valid = write("valid.tsv", "".join(f"{n} {en}\t{de}\n" for n, (en, de) in enumerate(rows)))
    score = "translation/en-de/chrf"
    train(task="translation", max_update=1, valid=f"en,de={valid}", best_metric=score)
    assert f"valid/{score}" in metrics_of("checkpoints")[-1]

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

import xlm
from tests.classify.test_classify import BRIEF, ROUNDING, ROWS, SMALL, pair_table, table
from tests.huggingface.published import open_folder
from tests.support import options_of, randomised
from xlm.classify import task as classify_task
from xlm.classify.windows import windows_of
from xlm.nn.transformer import Transformer

FILLER = ["the", "film", "was", "long", "and", "then", "a", "man", "went", "home"]
VERDICTS = {"superb": "good", "awful": "bad"}


def reviews(count, words, seed=0):
    """Rows whose last word alone tells the label."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count // 2):
        for verdict, label in VERDICTS.items():
            rows.append((" ".join([*rng.choices(FILLER, k=words), verdict]), label))
    return rows


def pass_sizes(monkeypatch):
    """Return a list that gets the number of tokens of each pass through the model."""
    sizes = []
    forward = Transformer.forward

    def recorded(self, tokens, **arguments):
        sizes.append(tokens.numel())
        return forward(self, tokens, **arguments)

    monkeypatch.setattr(Transformer, "forward", recorded)
    return sizes


@pytest.mark.parametrize("room", [4, 9, 32])
@pytest.mark.parametrize(
    "lengths", [[0], [4], [33], [1000], [0, 0], [0, 50], [2, 100], [100, 2], [30, 2], [90, 300]]
)
def test_windows_fit_and_leave_no_token_out(lengths, room):
    texts = [torch.arange(length) for length in lengths]
    windows = windows_of(texts, room)
    assert all(sum(map(len, window)) <= room for window in windows)
    assert (len(windows) == 1) == (sum(lengths) <= room)
    assert len(windows) <= 1 + 3 * sum(lengths) / room
    for text, pieces in zip(texts, zip(*windows, strict=True), strict=True):
        assert torch.equal(torch.cat(pieces).unique(), text)
        if len(text) <= room // 2:
            assert all(torch.equal(piece, text) for piece in pieces)


@pytest.mark.slow
@pytest.mark.parametrize(("bptt_len", "expected_length"), [(None, 192), (64, 64)])
def test_a_verdict_at_the_end_of_a_review_is_learnt(bptt_len, expected_length):
    model = xlm.train(
        **SMALL | {"bptt_len": bptt_len, "tokenizer": "word", "embed_dim": 32, "dropout": 0},
        weight_init="standard",
        optimizer="adamw",
        lr=0.01,
        batch_size=8,
        train=table("train.tsv", reviews(80, words=150)),
        valid=table("valid.tsv", reviews(20, words=150, seed=1)),
        max_epoch=24,
    )
    assert model.tasks["classify"].options.bptt_len == expected_length
    texts, labels = zip(*reviews(20, words=150, seed=2), strict=True)
    assert model.generate(list(texts)) == list(labels)


def test_a_published_model_is_read_up_to_its_context_alone_and_in_pairs(published):
    origin = published("bert")
    positions = json.loads(Path(origin, "config.json").read_text())["max_position_embeddings"]
    single = xlm.train(**BRIEF, init=origin, train=table("t.tsv", reviews(8, words=600)))
    assert single.tasks["classify"].longest_row == positions
    paired = options_of(**BRIEF, init=single.path, train=pair_table(), savedir="pairs")
    assert paired.bptt_len == (positions - 3) // 2


@pytest.mark.parametrize("paired", [False, True])
def test_all_of_a_text_counts_in_a_stored_and_an_imported_classifier(paired):
    train = pair_table() if paired else table("train.tsv", ROWS)
    model = xlm.train(**SMALL | BRIEF, train=train)
    randomised(model.tasks["classify"])
    imported = xlm.load(model.export("out"))

    start = "The dog sang. " * 30
    prompts = [start + "superb", start + "awful"]
    if paired:
        prompts = [f"A cat.\t{prompt}" for prompt in prompts] + [f"{prompts[0]}\t{prompts[1]}"]
    results = model.classify(prompts)
    assert results[0].probabilities != pytest.approx(results[1].probabilities, abs=ROUNDING)
    for prompt, result in zip(prompts, results, strict=True):
        for alone in (model.classify(prompt), imported.classify(prompt)):
            assert alone.probabilities == pytest.approx(result.probabilities, abs=ROUNDING)

    # `evaluate` reads a row as `classify` does.
    row = (*prompts[0].split("\t"), results[0].label)
    header = ("premise", "hypothesis", "label") if paired else ("text", "label")
    scores = model.evaluate(table("test.tsv", [row], header))
    probability = torch.tensor(-scores["loss"]).exp().item()
    assert probability == pytest.approx(results[0].probability, abs=ROUNDING)


def test_a_very_long_text_takes_many_small_passes(monkeypatch):
    sizes = pass_sizes(monkeypatch)
    rows = [*reviews(6, words=5), *reviews(2, words=12_000)]
    data = table("train.tsv", rows)
    model = xlm.train(**SMALL | {"tokenizer": "word"}, train=data, valid=data, max_update=1)
    model.classify([text for text, _ in rows])
    assert max(sizes) < 5000 < sum(sizes)


def test_passes_that_are_recomputed_give_the_same_gradient(monkeypatch):
    trainer = xlm.Trainer(**SMALL, train=table("train.tsv", ROWS), dropout=0.3)
    trainer.close()
    task = trainer.network.by_name["classify"].train()
    texts = torch.randint(10, 200, (2, 300))
    monkeypatch.setattr(classify_task, "_TOKENS_AT_ONCE", 100)

    def gradient():
        torch.manual_seed(0)
        loss = task.loss(texts, torch.tensor([[0], [1]]))
        return torch.autograd.grad(loss, task.dense.weight)

    recomputed = gradient()
    monkeypatch.setattr(classify_task, "checkpoint", lambda run, argument, **_: run(argument))
    torch.testing.assert_close(recomputed, gradient())


@pytest.mark.parametrize("origin", [None, "bert"])
def test_an_export_carries_the_length_up_to_which_it_answers_alike(published, origin):
    flags = {"init": published(origin), "bptt_len": 20} if origin else SMALL | {"bptt_len": 20}
    model = xlm.train(**flags | BRIEF, train=table("train.tsv", ROWS))
    randomised(model.tasks["classify"])
    _, tokenizer = open_folder(model.export("out"))
    assert tokenizer.model_max_length == 22
    assert "reads 22 tokens at once" in Path("out/README.md").read_text()

    text = "the"
    while len(tokenizer(f"{text} the").input_ids) <= tokenizer.model_max_length:
        text += " the"
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        logits = theirs(**tokenizer(text, truncation=True, return_tensors="pt")).logits
    expected = logits.softmax(1).max().item()
    assert model.classify(text).probability == pytest.approx(expected, abs=ROUNDING)

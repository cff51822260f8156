import random

import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import SPECK, metrics_of, same_weights, state_of, write
from xlm.training import count_init

KINDS = [["the", "a", "one"], ["dog", "cat", "hen"], ["sleeps", "eats", "runs"]]


@pytest.fixture
def text(pairs):
    return write("a.en", "".join(f"{en}\n" for en, _ in pairs))


def begun(**flags):
    return xlm.Trainer(**SPECK | flags).network


def test_tokens_with_the_same_neighbours_start_alike():
    choose = random.Random(0).choice
    lines = (" ".join(choose(kind) for kind in KINDS) for _ in range(2000))
    network = begun(train=write("a.en", "\n".join(lines)), tokenizer="word")
    ids = [network.tokenizer.encode(word)[0] for kind in KINDS for word in kind]
    vectors = network.transformer.embedding.weight[ids]
    vectors = F.normalize(vectors - vectors.mean(0))
    same_kind = torch.arange(9)[:, None] // 3 == torch.arange(9) // 3
    assert (vectors @ vectors.T)[same_kind].min() > 0.5 > (vectors @ vectors.T)[~same_kind].max()


def nearest_words(network, words, among):
    def vectors(texts):
        rows = network.transformer.embedding.weight[[network.tokenizer.encode(t)[0] for t in texts]]
        return F.normalize(rows - rows.mean(0))

    return [among[index] for index in (vectors(words) @ vectors(among).T).argmax(1)]


def test_a_masked_models_tokens_start_near_those_of_their_topic():
    """The same word stands between any two, so neighbours tell nothing."""
    rng = random.Random(0)
    topics = [[f"{topic}{letter}" for letter in "abcdef"] for topic in "pqrstuvw"]
    lines = [" and ".join(["so", *rng.sample(rng.choice(topics), 4), "so"]) for _ in range(2000)]
    flags = {"train": write("a.en", "\n".join(lines)), "tokenizer": "word", "embed_dim": 32}
    firsts, seconds = [topic[0] for topic in topics], [topic[1] for topic in topics]
    assert nearest_words(begun(**flags, task="masked"), firsts, seconds) == seconds
    without = begun(**flags, task="masked", topic_share=0, savedir="without")
    assert nearest_words(without, firsts, seconds) != seconds


def test_a_masked_models_words_start_near_their_translations():
    rng = random.Random(0)
    rows = [rng.sample("abcdefghijkl", 3) for _ in range(1000)]
    lines = [" ".join(f"x{c}" for c in row) + "\t" + " ".join(f"y{c}" for c in row) for row in rows]
    flags = {"train": "en,de=" + write("a.tsv", "\n".join(lines)), "trust_data": True}
    network = begun(**flags, task="masked+translation", tokenizer="word", embed_dim=24, heads=2)
    words, translations = ([side + letter for letter in "abcdefghijkl"] for side in "xy")
    assert nearest_words(network, words, translations) == translations


def coded_lines(side, seed):
    rng = random.Random(seed)
    rows = [rng.sample("abcdefghijkl", 4) for _ in range(600)]
    return [" ".join(side + letter for letter in row) for row in rows]


@pytest.mark.parametrize("task", ["translation", "masked+translation", "backtranslation"])
def test_a_translators_words_start_near_their_translations(task):
    """Without topics, only the links can tell: those of the pairs, or those of a word list."""
    words, translations = ([side + letter for letter in "abcdefghijkl"] for side in "xy")
    if task != "backtranslation":
        pairs, plain = zip(coded_lines("x", 0), coded_lines("y", 0), strict=True), []
    else:
        pairs = zip(words, translations, strict=True)
        plain = [
            f"{language}=" + write(f"{language}.txt", "\n".join(coded_lines(side, ord(side))))
            for language, side in (("en", "x"), ("de", "y"))
        ]
    train = [*plain, "en,de=" + write("a.tsv", "\n".join(map("\t".join, pairs)))]
    flags = {"train": train, "task": task, "trust_data": True, "tokenizer": "word"}
    flags |= {"embed_dim": 64, "heads": 2, "topic_share": 0, "max_update": 1}
    assert nearest_words(begun(**flags), words, translations) == translations
    unlinked = begun(**flags, link_weight=0, savedir="unlinked")
    assert nearest_words(unlinked, words, translations) != translations


@pytest.mark.slow
def test_a_translator_learns_sooner_from_its_links(corpus):
    flags = {"train": corpus, "task": "translation", "preset": "tiny", "max_update": 20}
    flags |= {"calibrate": False, "device": "cpu"}
    xlm.train(**flags, savedir="linked")
    xlm.train(**flags, count_init=False, savedir="random")
    linked, plain = (metrics_of(name)[-1] for name in ("linked", "random"))
    assert linked["valid/translation/en-de/loss"] < plain["valid/translation/en-de/loss"]


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_model_prefers_common_tokens(text, tied):
    network = begun(train=text, embed_dim=128, tied_embed=tied)
    counts = network.languages.counts[0].float()
    logits = network.by_name["causal"](counts.multinomial(500, True)[:, None]).mean((0, 1))
    assert torch.stack([logits, counts.log1p()]).corrcoef()[0, 1] > 0.9


@pytest.mark.parametrize("tied", [True, False])
def test_a_masked_model_starts_with_larger_embeddings_and_the_same_logits(text, tied):
    large = begun(train=text, task="masked", tied_embed=tied, topic_share=0)
    small = begun(train=text, tied_embed=tied, savedir="small")
    assert large.transformer.embedding.weight.allclose(3 * small.transformer.embedding.weight)
    tokens, models = torch.arange(10, 30)[None], (large.transformer, small.transformer)
    logits = (each.eval().logits(each(tokens)) for each in models)
    torch.testing.assert_close(*logits, atol=0.01, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["causal", "masked"])
def test_it_learns_sooner(text, task):
    for chosen in (True, False):
        flags = {"preset": "tiny", "max_update": 30, "count_init": chosen, "device": "cpu"}
        flags["topic_share"] = 0  # These lines have no topics.
        xlm.train(train=text, task=task, savedir=str(chosen), **flags)
    counted, plain = (metrics_of(name)[-1]["valid/loss"] for name in ("True", "False"))
    assert counted < plain


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, True),
        ({"task": "masked"}, True),
        ({"count_init": False}, False),
        ({"architecture": "gpt2"}, False),
        ({"optimizer": "adamw"}, False),
        ({"train": "pairs"}, False),
        ({"train": "pairs", "task": "masked"}, True),
        ({"train": "pairs", "task": "masked+translation"}, True),
        ({"train": "pairs", "task": "translation"}, True),
        ({"train": "pairs", "task": "causal+translation"}, False),
        ({"train": "pairs", "task": "causal+translation", "count_init": True}, True),
    ],
)
def test_it_is_the_default_only_where_it_is_tuned(text, corpus, flags, expected):
    network = begun(**flags | {"train": corpus if "train" in flags else text})
    assert network.options.count_init is expected


def test_a_large_corpus_is_counted_only_on_request(text, monkeypatch):
    monkeypatch.setattr(count_init, "MOST_TOKENS", 100)
    assert not begun(train=text).options.count_init
    assert begun(train=text, count_init=True, savedir="asked").options.count_init


@pytest.mark.parametrize("content", ["a", "a a a a", "a b\n" * 5])
@pytest.mark.parametrize("tokenizer", ["word", "char", "bpe"])
@pytest.mark.parametrize("task", ["causal", "masked"])
def test_next_to_no_text_gives_usable_embeddings(content, tokenizer, task):
    network = begun(train=write("a.txt", content), tokenizer=tokenizer, task=task)
    weight = network.transformer.embedding.weight
    assert weight.isfinite().all() and len(weight.unique(dim=0)) == len(weight)


def test_resuming_keeps_the_embeddings_rate(train, text):
    train(train=text, max_update=6, savedir="whole")
    train(train=text, max_update=6, stop_after=3)
    xlm.train(re_training="checkpoints", device="cpu")
    assert state_of("checkpoints")["args"]["count_init"] and same_weights("whole", "checkpoints")


@pytest.mark.parametrize(("task", "share"), [("causal", 0.2), ("masked", 1)])
def test_only_a_causal_model_lowers_the_embeddings_rate(text, task, share):
    def peak_rates(**flags):
        trainer = xlm.Trainer(**SPECK, train=text, task=task, **flags)
        trainer.close()
        return [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizer.parts]

    counted = peak_rates(count_init=True)
    plain = peak_rates(count_init=False)
    assert counted == pytest.approx([plain[0], share * plain[1]])


def test_fine_tuning_does_not_inherit_it(train, text):
    base = train(train=text, savedir="base")
    train(train=text, init=base.path)
    assert state_of("base")["args"]["count_init"]
    assert not state_of("checkpoints")["args"].get("count_init")


def test_only_a_new_llama_takes_it(train, models):
    for flags in ({"architecture": "bert"}, {"init": models["causal"].path, "layers": 2}):
        with pytest.raises(xlm.OptionError, match="--count-init is for a new llama"):
            train(count_init=True, **flags)

import itertools
import math
from collections import Counter

import pytest
import torch

import xlm
from tests.support import randomised, write
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, beam_search, choose, sample
from xlm.nn.transformer import Transformer, TransformerConfig

PROMPTS = ["The", "Did my old teacher buy the", "", "Wir werden morgen", "🦓 未知"]
# Barely trained models are asked to translate whatever comes, German included.
pytestmark = pytest.mark.filterwarnings("ignore:an input seems to be in")
SEARCHES = [{"temperature": 0}, {"beam": 3}, {"temperature": 1, "top_p": 0.9, "seed": 5}]


@pytest.fixture
def transformer():
    with torch.inference_mode():
        yield randomised(Transformer(TransformerConfig(5, 16, 24, layers=2, heads=2))).eval()


def log_probability(transformer, prompt, new):
    """Without a cache."""
    tokens = torch.tensor([[*prompt.ids, *new]])
    hidden = transformer(tokens, prefix=torch.tensor([prompt.prefix]))[0, len(prompt.ids) - 1 : -1]
    return float(transformer.logits(hidden).log_softmax(-1)[range(len(new)), new].sum())


def test_cached_greedy_decoding_equals_uncached(transformer):
    prompts = [Prompt([1, 2, 3, 4], 8, prefix=3), Prompt([2], 5)]
    found = sample(transformer, prompts, Search(eos_id=0, min_new=9))
    for prompt, hypothesis in zip(prompts, found, strict=True):
        new = []
        for _ in range(prompt.max_new):
            new.append(
                max(range(1, 5), key=lambda t: log_probability(transformer, prompt, [*new, t]))
            )
        assert hypothesis.ids == new
        assert hypothesis.log_probability == pytest.approx(
            log_probability(transformer, prompt, new)
        )


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_wide_beam_finds_the_best_sequences(transformer, penalty):
    prompt = Prompt([1, 2], max_new=3)
    bodies = [list(b) for n in range(4) for b in itertools.product(range(1, 5), repeat=n)]

    def rank(body):
        new = [*body, 0][:3]
        return log_probability(transformer, prompt, new) / len(new) ** penalty

    search = Search(eos_id=0, beam=100, samples=3, length_penalty=penalty)
    (found,) = beam_search(transformer, [prompt], search)
    assert [hypothesis.ids for hypothesis in found] == sorted(bodies, key=rank)[:-4:-1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0, 0.4]),
        ({"top_k": 2}, [0, 5 / 9, 0, 4 / 9]),
        ({"top_p": 0.6}, [0, 5 / 9, 0, 4 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 42, 25 / 42, 0, 16 / 42]),
    ],
)
def test_sampling_follows_the_filtered_distribution(settings, expected):
    log_probs = torch.tensor([0.1, 0.5, 0, 0.4]).log().expand(1000, -1)
    search = Search(eos_id=0, **{"temperature": 1} | settings)
    tokens = choose(log_probs, torch.arange(1000).double() / 1000, search)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("task", ["causal", "translation"])
@pytest.mark.parametrize("search", SEARCHES)
def test_output_does_not_depend_on_the_batch(models, task, search):
    options = search | {"max_new_tokens": 40, "repetition_penalty": 1.2}
    options |= {"to": "de"} if task == "translation" else {}
    alone = [models[task].generate(prompt, **options) for prompt in PROMPTS]
    assert models[task].generate(PROMPTS, **options) == alone
    assert models[task].generate(PROMPTS[::-1], batch_size=2, **options) == alone[::-1]


@pytest.mark.parametrize("task", ["causal", "translation"])
def test_beam_one_is_greedy(models, pairs, task):
    options = {"max_new_tokens": 25} | ({"to": "de"} if task == "translation" else {})
    prompts = [en[:20] for en, _ in pairs[:20]]
    greedy = models[task].generate(prompts, temperature=0, **options)
    assert models[task].generate(prompts, beam=1, **options) == greedy


def test_control_tokens_are_never_written(models, monkeypatch):
    tokenizer = models["translation"].tasks["translation"].tokenizer
    written = Counter()
    monkeypatch.setattr(tokenizer, "decode", lambda ids: written.update(ids) or "")
    models["translation"].translate("A dog.", to="de", temperature=1000, num_samples=150, seed=0)
    assert len(written) > 380
    assert not written.keys() & tokenizer.controls.values()


def test_seeds_and_samples(models):
    def draw(prompt, **options):
        return models["causal"].generate(prompt, temperature=1.5, max_new_tokens=12, **options)

    samples = draw("The", num_samples=4, seed=1)
    assert len(set(samples)) == 4
    assert all(text.startswith("The") for text in samples)
    assert samples == draw("The", num_samples=4, seed=1) != draw("The", num_samples=4, seed=2)
    assert len(set(draw(["The"] * 4, seed=1))) == 4


def test_the_repetition_penalty_discourages_repeats(transformer):
    def written(penalty):
        search = Search(eos_id=0, min_new=9, repetition_penalty=penalty)
        return sample(transformer, [Prompt([1], 3)], search)[0].ids

    assert written(1e-4) == [1, 1, 1]
    assert len({1, *written(1e4)}) > len({1, *written(1)})


def test_length_limits(train):
    text = write("a.txt", "a a a a b\n" * 400)
    model = train(train=text, valid=text, tokenizer="word", max_update=80, dropout=0)
    assert model.generate("a", temperature=0) == "a a a a b"
    assert model.generate("a", temperature=0, max_new_tokens=2) == "a a a"
    assert model.generate("a", temperature=0, min_new_tokens=6) == "a a a a b\na a a a b"


def test_records_end_with_their_line(train):
    text = write("a.txt", "a b c\nd e\n" * 200)
    model = train(train=text, valid=text, tokenizer="word", lines="records", max_update=60)
    assert model.generate(["a", "d e"], temperature=0) == ["a b c", "d e"]


def test_a_document_model_writes_newlines_and_spacing(train):
    text = write("a.txt", "if x:\n  go\n\n" * 400)
    model = train(train=text, tokenizer="char", lines="document", valid=text, max_update=120)
    assert model.generate("if x:\n  ", temperature=0, max_new_tokens=6) == "if x:\n  go\n\nif"


def test_text_longer_than_the_context(models):
    long = "The dog sees the cat. " * 40
    with pytest.warns(xlm.XLMWarning, match="its last 32 tokens"):
        assert models["causal"].generate(long, seed=0).startswith(long.strip())
    assert len(models["masked"].fill(f"<mask> {long}<mask>.").candidates) == 2
    with pytest.raises(xlm.DataError, match="one sentence a line"):
        models["translation"].score(f"{long * 10}\tDer Hund.")


def test_filling_lists_the_models_own_probabilities(models):
    model = models["masked"]
    texts = ["The <mask> sleeps.", "<mask> Hund <mask> heute nicht im Garten."]
    filled = model.fill(texts, candidates=3)
    assert [len(each.candidates) for each in filled] == [1, 2]
    assert [each.text for each in filled] == [model.fill(text).text for text in texts]
    tokenizer = model.tokenizer
    before, after = tokenizer.encode("The"), tokenizer.encode("sleeps.")
    with torch.no_grad():
        logits = model.tasks["masked"](torch.tensor([[3, *before, 5, *after, 3]]))
    best = logits[0, 1 + len(before)].softmax(-1)[6:].topk(3)
    assert [c.probability for c in filled[0].candidates[0]] == pytest.approx(
        best.values.tolist(), rel=1e-4
    )
    assert filled[0].text == f"The {tokenizer.decode(best.indices[:1] + 6)} sleeps."


@pytest.mark.slow
@pytest.mark.parametrize("lang_embed", [False, True])
def test_a_model_learns_to_translate_and_to_fill_from_the_other_side(train, lang_embed):
    words = {"one": "eins", "two": "zwei", "red": "rot", "big": "groß"}
    rows = [f"{a} {b}\t{words[a]} {words[b]}\n" for a in words for b in words]
    data = "en,de=" + write("a.tsv", "".join(rows) * 30)
    model = train(
        task="translation",
        train=data,
        valid=data,
        tokenizer="word",
        lang_embed=lang_embed,
        embed_dim=32,
        layers=2,
        dropout=0,
        translate_share=0.5,
        batch_tokens=256,
        max_update=400,
    )
    assert model.translate(["two red", "big one"], to="de") == ["zwei rot", "groß eins"]
    with pytest.warns(xlm.XLMWarning, match="translating de into en"):
        assert model.translate("rot zwei") == "red two"
    assert model.fill("one big\teins <mask>").text == "one big\teins groß"
    assert model.fill("<mask> two<TAB>rot zwei").text == "red two\trot zwei"
    right, wrong = model.score(["one big\teins groß", "one big\teins rot"])
    assert right.tokens == 3
    assert right.log_probability > wrong.log_probability + 2


def test_scores_are_log_probabilities(models):
    causal, text = models["causal"], "The dog sleeps."
    ids = torch.tensor([3, *causal.tokenizer.encode(text), 3])
    with torch.no_grad():
        log_probs = causal.tasks["causal"](ids[None, :-1])[0].log_softmax(-1)
    expected = float(log_probs[range(len(ids) - 1), ids[1:]].sum())
    score = causal.score(text)
    assert (score.log_probability, score.tokens) == (pytest.approx(expected), len(ids) - 1)
    assert score.perplexity == pytest.approx(math.exp(-expected / score.tokens))
    likely, unlikely = models["masked"].score([text, "qqq ÿÿÿ"])
    assert likely.tokens == len(ids) - 2
    assert likely.perplexity < unlikely.perplexity


@pytest.mark.parametrize(
    ("task", "prompt", "options", "needed"),
    [
        ("causal", "A <mask>.", {}, "masked"),
        ("causal", "A dog.", {"to": "de"}, "translation"),
        ("masked", "A dog", {}, "causal"),
        ("masked", "A <mask>.\tEin Hund.", {}, "translation"),
        ("translation", "A <mask>.", {}, "masked"),
    ],
)
def test_a_job_the_model_lacks_names_the_command(models, task, prompt, options, needed):
    with pytest.raises(xlm.CheckpointError, match=f"It can .* xlm train --task {needed} "):
        models[task].generate(prompt, **options)


def test_untrained_directions_are_refused(train):
    one_way = train(task="translation", directions="en-de", translate_share=1, max_update=1)
    with pytest.raises(xlm.OptionError, match="translates only en-de"):
        one_way.translate("Ein Hund.", to="en")
    with pytest.raises(xlm.OptionError, match="knows en, de"):
        one_way.translate("A dog.", to="fr")
    with pytest.raises(xlm.CheckpointError, match="not trained to translate"):
        train(task="translation", translate_share=0, max_update=1).translate("A dog.")


def test_a_mixed_model_does_each_job(train):
    model = train(task="causal+masked+translation", max_update=3)
    continued, filled = model.generate(["The dog", "A <mask>."], max_new_tokens=2)
    assert continued.startswith("The dog")
    assert filled == model.fill("A <mask>.").text
    assert model.generate("A dog.", to="de") == model.translate("A dog.", to="de")

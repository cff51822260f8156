"""Length ratios, n-gram blocking, the off-target penalty, ensembles, and their calibration."""

import dataclasses
import itertools

import pytest
import torch

import xlm
from tests.support import state_of
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.tasks.calibration import bleu_weight, unrepeated_ngram

PROMPTS = [Prompt([7, 8, 9][:n], max_new=14) for n in (1, 3, 2)]


def greedy(transformers, prompt, eos, size=0):
    """The plain reference: no cache, and probabilities averaged one step at a time."""
    written = []
    while len(written) < prompt.max_new:
        tokens = torch.tensor([[*prompt.ids, *written]])
        probs = sum(model.logits(model(tokens))[0, -1].softmax(-1) for model in transformers)
        if size:
            for start in range(len(written) - size + 1):
                if written[start : start + size - 1] == written[len(written) - size + 1 :]:
                    probs[written[start + size - 1]] = 0
        probs[eos] = 0
        written.append(int(probs.argmax()))
    return written


@pytest.fixture(scope="module")
def second(train, tmp_path_factory):
    return train(max_epoch=2, seed=2, embed_dim=24, savedir=tmp_path_factory.mktemp("second"))


@pytest.mark.parametrize("beam", [0, 1])
@pytest.mark.parametrize(("members", "size"), [(1, 1), (1, 2), (2, 0), (2, 3)])
@torch.no_grad()
def test_blocking_and_ensembles_match_the_plain_reference(models, second, beam, members, size):
    first, *others = [m.tasks["causal"].transformer for m in (models["causal"], second)[:members]]
    eos = second.tokenizer.eos_id
    search = Search(eos, min_new=99, beam=beam, no_repeat_ngram=size, ensemble=others)
    found = [best.ids for (best,) in generate(first, PROMPTS, search, 8)]
    assert found == [greedy([first, *others], prompt, eos, size) for prompt in PROMPTS]
    assert found != [greedy([first], prompt, eos) for prompt in PROMPTS]


@pytest.mark.parametrize("search", [{"beam": 4}, {"beam": 30}, {"temperature": 1.0}])
@torch.no_grad()
def test_every_hypothesis_keeps_its_own_limits(models, second, search):
    task, eos = models["causal"].tasks["causal"], second.tokenizer.eos_id
    prompts = [Prompt([7, 8], max_new=least + 3, min_new=least) for least in (2, 40, 11)]
    others = [second.tasks["causal"].transformer]
    search = Search(eos, samples=4, no_repeat_ngram=2, ensemble=others, **search)
    outputs = generate(task.transformer, prompts, search, 32)
    for prompt, hypotheses in zip(prompts, outputs, strict=True):
        for hypothesis in hypotheses:
            ids = hypothesis.ids
            assert prompt.min_new <= len(ids) <= prompt.max_new
            assert len({*itertools.pairwise(ids)}) == max(0, len(ids) - 1)


def test_blocking_everything_still_gives_an_output(models):
    assert models["causal"].generate("A", no_repeat_ngram=1, min_new_tokens=420, max_new_tokens=420)


@pytest.mark.parametrize("beam", [0, 3])
@torch.no_grad()
def test_an_ngram_may_come_as_often_as_the_source_has_it(models, beam):
    task, tokenizer = models["causal"].tasks["causal"], models["causal"].tokenizer
    bias = torch.zeros(len(tokenizer))
    bias[9] = 100  # It would write nothing else.
    sources = [[7, 9, 8], [9, 9, 9, 9, 8], [7, 7, 7, 7]]
    prompts = [Prompt(ids, max_new=6, prefix=len(ids)) for ids in sources]
    search = Search(tokenizer.eos_id, min_new=99, beam=beam, no_repeat_ngram=2, bias=bias)
    outputs = [best.ids for (best,) in generate(task.transformer, prompts, search, 8)]
    assert [list(itertools.pairwise(ids)).count((9, 9)) for ids in outputs] == [1, 3, 1]


@pytest.mark.parametrize("beam", [0, 3])
@torch.no_grad()
def test_a_prompts_spared_tokens_escape_the_bias(models, beam):
    task, tokenizer = models["causal"].tasks["causal"], models["causal"].tokenizer
    bias = torch.full((len(tokenizer),), -100.0)
    prompts = [Prompt([7], max_new=token - 7, spared=[token]) for token in (9, 12, 10)]
    search = Search(tokenizer.eos_id, beam=beam, bias=bias)
    outputs = [best.ids for (best,) in generate(task.transformer, prompts, search, 8)]
    assert outputs == [[9] * 2, [12] * 5, [10] * 3]


def test_ratios_are_to_the_sources_tokens(models, monkeypatch):
    model, sources = models["translation"], ["The dog sleeps.", "The old woman buys a red car."]
    sizes = [len(model.tokenizer.encode(source)) for source in sources]
    monkeypatch.setattr(type(model.tokenizer), "decode", lambda _, ids: "x" * len(ids))
    written = model.translate(sources, to="de", min_length_ratio=4, max_length_ratio=4)
    assert written == ["x" * 4 * size for size in sizes]
    assert model.translate(sources, to="de", max_length_ratio=0.01) == ["x", "x"]
    assert model.translate(sources, to="de", min_length_ratio=4, max_new_tokens=3) == ["xxx", "xxx"]
    with pytest.raises(xlm.OptionError, match="above --max-length-ratio"):
        model.translate(sources, min_length_ratio=2, max_length_ratio=1)


def test_the_off_target_penalty_keeps_to_the_target_language(train, pairs, monkeypatch):
    model = train(task="translation", max_update=1, lexicon=False)
    english, german = model.tasks["translation"].languages.counts
    monkeypatch.setattr(type(model.tokenizer), "decode", lambda _, ids: " ".join(map(str, ids)))

    def english_tokens(penalty):
        sampling = {"temperature": 1, "seed": 1, "off_target_penalty": penalty}
        # In lower case, a source has no names, which would be spared.
        sources = [en.lower() for en, _ in pairs[:8]]
        written = model.translate(sources, to="de", as_is=True, **sampling)
        ids = map(int, " ".join(written).split())
        return sum(bool(english[i] > 5 and not german[i]) for i in ids)

    assert english_tokens(0) > 0 == english_tokens(20)


def test_the_off_target_penalty_needs_both_languages_counted(models, monkeypatch):
    task = models["translation"].tasks["translation"]
    counts = task.languages.counts * torch.tensor([[1], [0]])
    languages = dataclasses.replace(task.languages, counts=counts)
    monkeypatch.setattr(task.layout, "languages", languages)
    with pytest.warns(UserWarning, match="needs training text in en"):
        written = models["translation"].translate("The dog.", to="de", off_target_penalty=9)
    assert written == models["translation"].translate("The dog.", to="de")


def test_an_ensemble_on_the_command_line(models, second, corpus, cli):
    flags = ["--checkpoint", models["causal"].path, "--prompt", "The", "--temperature", 0]
    alone, with_itself, both = (
        cli("generate", *flags, *more)[1]
        for more in ([], ["--ensemble", models["causal"].path], ["--ensemble", second.path])
    )
    assert alone == with_itself != both
    path, asked = models["translation"].path, {"metrics": "chrf", "beam": 1, "to": "de"}
    assert models["translation"].evaluate(corpus, **asked, ensemble=[path]) == models[
        "translation"
    ].evaluate(corpus, **asked)


def test_a_member_that_does_not_fit_is_named(models, train):
    train(max_update=1, vocab_size=300)
    for member, message in (("checkpoints", "vocabulary"), (models["masked"].path, "its task")):
        with pytest.raises(xlm.CheckpointError, match=message):
            models["causal"].generate("A", ensemble=[member])
    train(task="translation", max_update=1, target_position=0, savedir="unshifted")
    with pytest.raises(xlm.CheckpointError, match="--target-position"):
        models["translation"].translate("A", to="de", ensemble=["unshifted"])
    with pytest.raises(xlm.OptionError, match="not to fill masks"):
        models["masked"].fill("A <mask>", ensemble=[models["masked"].path])


def test_the_blocked_ngram_is_one_that_real_text_does_not_repeat():
    assert unrepeated_ngram([[1, 2, 3, 1, 2]]) == 3
    assert unrepeated_ngram([[1, 2, 3, 4, 1, 2, 3, 4]]) == 5
    assert unrepeated_ngram([[1] * 30]) == 0


def test_bleu_counts_for_more_on_more_pairs():
    assert [bleu_weight(pairs) for pairs in (16, 200, 300, 1000)] == [0.5, 0.5, 0.75, 1]


@pytest.mark.slow
def test_calibrating_fits_the_length_and_the_best_checkpoint_keeps_it(train, corpus):
    flags = {"task": "translation", "directions": "en-de", "valid": corpus, "valid_pairs": 0}
    model = train(**flags, max_update=40, calibrate=True, lexicon=False)
    assert state_of(model.path)["calibration"]["translation"]["en-de"]["min_length_ratio"] > 0

    def ratio(**given):
        scores = model.evaluate(corpus, metrics="length_ratio", **given)
        return scores["translation/en-de/length_ratio"]

    assert ratio(min_length_ratio=0) < 0.85 < ratio() < 1.15

    # A kill just before calibrating is made up for, and a second resume changes nothing.
    whole = state_of(model.path)
    torch.save({k: v for k, v in whole.items() if k != "calibration"}, model.path)
    xlm.train(re_training="checkpoints")
    assert state_of(model.path)["calibration"] == whole["calibration"]
    before = model.path.stat().st_mtime_ns
    xlm.train(re_training="checkpoints")
    assert model.path.stat().st_mtime_ns == before

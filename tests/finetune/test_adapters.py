"""Adapters learn while their base stays, and go from a checkpoint to a file and onto a base."""

import itertools
from pathlib import Path

import pytest
import torch

import xlm
from tests.records import RECORDS
from tests.support import ROOT, jsonl, same_weights, state_of, write

QUICK = {
    "device": "cpu",
    "threads": 1,
    "max_update": 12,
    "lr": 0.01,
    "batch_tokens": 256,
    "show_samples": 1,
}
PROMPTS = {"qa": RECORDS["qa"][:4], "summary": RECORDS["summary"][:4]}
NO_LEARNING = 1e-12  # a learning rate whose steps are far below float32's precision


@pytest.fixture
def base(models):
    return models["causal"].path


def adapt(base, template, **flags):
    """Train an adapter for a template. It and its run's folder get the template's name."""
    defaults = QUICK | {
        "template": template,
        "train": jsonl(f"{template}.jsonl", RECORDS[template]),
        "adapter": f"{template}:8",
        "savedir": template,
    }
    return xlm.train(**defaults | flags, init=base)


def texts(model, name, /, **options):
    return model.generate(PROMPTS[name], max_new_tokens=5, **options)


def log_probabilities(model, name, /, **options):
    return [score.log_probability for score in model.score(PROMPTS[name], **options)]


def answers(model, name, /, **options):
    """What a model writes for a template's prompts, and its exact scores of their targets."""
    return texts(model, name, **options), log_probabilities(model, name, **options)


def base_weights(path):
    weights = {}
    for name, weight in state_of(path)["weights"].items():
        if name.startswith("transformer.") and "adapters" not in name:
            weights[name] = weight
    return weights


def changed_weights(before, after):
    return {name for name in after if not torch.equal(before[name], after[name])}


# Training


@pytest.mark.parametrize("family", ["native", "gpt2", "bert"])
def test_a_fresh_adapter_changes_no_logit(base, published, corpus, family):
    if family == "native":
        flags = {"init": base, "template": "translation"}  # The adapter embeds its markers.
    else:
        flags = {"init": published(family)}
    trainer = xlm.Trainer(**flags, adapter="new", train=corpus, device="cpu")
    (adapted,) = trainer.network.eval().by_name.values()
    (plain,) = xlm.load(flags["init"], device="cpu").tasks.values()
    tokens = torch.randint(10, 200, (2, 9))
    assert adapted.transformer.adapter is not None
    assert torch.equal(adapted(tokens), plain(tokens))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_base_stays_bit_for_bit_and_the_adapter_learns_and_resumes(base, optimizer):
    flags = {"optimizer": optimizer, "weight_decay": 0.5, "checkpoint_activations": True}
    adapt(base, "qa", **flags, savedir="whole")
    adapt(base, "qa", **flags, stop_after=1)
    early_weights = state_of("qa")["weights"]
    xlm.train(re_training="qa", device="cpu")
    assert same_weights("whole", "qa")
    torch.testing.assert_close(base_weights("qa"), base_weights(base), atol=0, rtol=0)

    adapter_weights = early_weights.keys() - base_weights(base).keys()
    assert adapter_weights > {"transformer.adapters._qa.rows.weight"}
    assert changed_weights(early_weights, state_of("qa")["weights"]) == adapter_weights


def test_another_adapter_leaves_the_first_as_it_was(base):
    expected = answers(adapt(base, "qa"), "qa")
    adapt("qa", "summary", stop_after=3)
    both = xlm.train(re_training="summary", device="cpu")
    assert both.adapters == ["qa", "summary"]
    assert answers(both, "qa", adapter="qa") == expected
    assert answers(both, "summary") == answers(both, "summary", adapter="summary")


def test_an_earlier_adapter_trains_on_from_where_it_was(base):
    expected = log_probabilities(adapt(base, "qa"), "qa")
    both = adapt("qa", "summary")
    further = adapt("summary", "qa", savedir="further", lr=NO_LEARNING)
    # The tolerance is about a hundred roundings in float32.
    assert log_probabilities(further, "qa") == pytest.approx(expected, rel=1e-5)
    assert answers(further, "summary", adapter="summary") == answers(both, "summary")
    with pytest.raises(xlm.OptionError, match="it is --adapter qa:8"):
        adapt("summary", "qa", adapter="qa:9")


def test_thawing_the_base_keeps_what_the_adapter_has_learnt(base):
    expected = texts(adapt(base, "qa"), "qa")
    thawed = adapt("qa", "qa", savedir="thawed", lr=NO_LEARNING, train_base=True)
    assert texts(thawed, "qa", beam=1) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"adapter": "a"}, "Name one with --init"),
        ({"train_base": True}, "is for --adapter"),
    ],
)
def test_a_flag_that_needs_another_says_so(flags, message):
    with pytest.raises(xlm.OptionError, match=message):
        xlm.train(**flags)


def test_a_width_of_zero_is_refused(base):
    with pytest.raises(xlm.OptionError, match="a name and perhaps a width"):
        xlm.train(adapter="a:0", init=base)


def test_a_frozen_base_with_language_embeddings_takes_no_new_language():
    with pytest.raises(xlm.OptionError, match="as in LANG=FILE, if it is one of: en, de"):
        adapt(ROOT / "tests/format1/checkpoint.pt", "summary")


# Files


def test_one_base_serves_several_files(base):
    expected = {}
    for name in PROMPTS:
        trained = adapt(base, name)
        expected[name] = answers(trained, name)
        trained.export(f"{name}.adapter", as_="adapter")

    model = xlm.load(base, device="cpu")
    plain_text = model.generate("The", seed=1)
    for name in ("qa", "summary", "qa"):
        assert answers(model, name, adapter=f"{name}.adapter") == expected[name]
    assert model.generate("The", seed=1) == plain_text

    # Neither the memory nor a file holds a second copy of the base.
    embeddings = model.network(None).transformer.embedding.weight
    for file in ("qa.adapter", "summary.adapter"):
        assert model.network(file).transformer.embedding.weight.data_ptr() == embeddings.data_ptr()
        assert all("adapters" in name for name in state_of(file)["weights"])


def test_the_commands_write_and_take_an_adapters_file(base, cli):
    expected = texts(adapt(base, "qa"), "qa")
    status, _, _ = cli("export", "qa", "qa.adapter", "--as", "adapter")
    assert status == 0

    adapter = ["--adapter", "qa.adapter"]
    prompts = ["--input", jsonl("in.jsonl", PROMPTS["qa"]), "--max-new-tokens", 5]
    _, output, _ = cli("generate", "--checkpoint", base, *adapter, *prompts)
    assert output.splitlines() == expected
    _, output, _ = cli("evaluate", base, *adapter, "--data", "qa.jsonl", "--metrics", "loss")
    assert "prompted/und" in output

    _, _, error = cli("export", "qa", "qa.adapter", "--as", "adapter")
    assert "exists" in error


@pytest.fixture
def styled(published, corpus):
    """A GPT-2 with an adapter, which is also in the file style.adapter."""
    trained = xlm.train(**QUICK, init=published("gpt2"), train=corpus, adapter="style")
    trained.export("style.adapter", as_="adapter")
    return trained


def test_a_published_base_takes_its_adapter_and_another_is_refused(styled, published, corpus, base):
    model = xlm.load(published("gpt2"), device="cpu")
    assert model.score("A dog.", adapter="style.adapter") == styled.score("A dog.")
    assert model.score("A dog.") != styled.score("A dog.")

    one_update_later = xlm.train(**QUICK | {"max_update": 1}, init=published("gpt2"), train=corpus)
    for wrong_base in (xlm.load(base), one_update_later):
        with pytest.raises(xlm.CheckpointError, match=r"was trained on .* has other weights"):
            wrong_base.generate("A", adapter="style.adapter")


def test_a_wrong_file_is_explained(styled, base):
    cut = write("cut", Path("style.adapter").read_bytes()[:-99])
    with pytest.raises(xlm.CheckpointError, match="cut short"):
        styled.generate("A", adapter=cut)
    with pytest.raises(xlm.CheckpointError, match="not an xlm adapter"):
        styled.generate("A", adapter=base)
    with pytest.raises(xlm.OptionError, match=r"is not one of this model's \(style\), nor a file"):
        styled.generate("A", adapter="nil")
    with pytest.raises(xlm.OptionError, match="is not a file"):
        xlm.load(base).generate("A", adapter="nil")
    with pytest.raises(xlm.CheckpointError, match="goes after --adapter"):
        xlm.load("style.adapter")


@pytest.mark.parametrize("task", ["masked", "translation", "classify"])
def test_the_other_tasks_take_adapters(models, corpus, labelled, task):
    base = models["masked"]
    data = labelled if task == "classify" else corpus
    trained = xlm.train(**QUICK, init=base.path, task=task, train=data, adapter="a")
    torch.testing.assert_close(base_weights("checkpoints"), base_weights(base.path), atol=0, rtol=0)

    file = trained.export("a.adapter", as_="adapter")
    prompt = "The <mask> dog." if task == "masked" else "The dog."
    assert base.generate(prompt, lang="en", adapter=file) == trained.generate(prompt, lang="en")
    assert (base.embed(prompt, adapter=file) == trained.embed(prompt)).all()
    assert (base.embed(prompt) != trained.embed(prompt)).any()
    if task == "translation":
        assert "<mask>" not in trained.generate("A <mask>.\tEin Hund.")


# Several adapters in one run


@pytest.fixture
def mixture(base):
    """The flags of a run with two templates, each with its data and its adapter."""
    data = []
    for name in PROMPTS:
        data.append(name + "=" + jsonl(f"{name}.jsonl", RECORDS[name] * 3))
    recipe = f'template = ["qa", "summary"]\nadapter = ["qa:4", "summary:8"]\ntrain = {data}\n'
    return QUICK | {"preset": write("mix.toml", recipe), "init": base}


@pytest.mark.parametrize("train_base", [False, True])
def test_an_update_changes_only_the_adapter_of_its_template(base, mixture, train_base):
    weights_by_update = []
    for update in range(1, 6):
        xlm.train(**mixture, train_base=train_base, re_training="auto", stop_after=update)
        weights_by_update.append(state_of("checkpoints")["weights"])

    updated_adapters = set()
    for before, after in itertools.pairwise(weights_by_update):
        changed = changed_weights(before, after)
        # The names are like transformer.adapters._qa.rows.weight.
        adapters = {name.split(".")[2] for name in changed if "adapters" in name}
        assert len(adapters) <= 1
        updated_adapters |= adapters
    assert updated_adapters == {"_qa", "_summary"}

    name = "transformer.norm.weight"
    base_has_changed = not torch.equal(weights_by_update[-1][name], base_weights(base)[name])
    assert base_has_changed == train_base


@pytest.mark.parametrize("train_base", [False, True])
def test_a_template_chooses_its_adapter(mixture, train_base):
    model = xlm.train(**mixture, train_base=train_base)
    for name in PROMPTS:
        assert answers(model, name, template=name) == answers(model, name, adapter=name)
    scores = model.evaluate(["qa=qa.jsonl", "summary=summary.jsonl"], metrics=["loss"])
    assert {"prompted/qa/loss", "prompted/summary/loss"} <= scores.keys()

    with pytest.raises(xlm.OptionError, match="choose --adapter among this model's: qa, summary"):
        model.export("a.adapter", as_="adapter")
    with pytest.raises(xlm.OptionError, match="for plain text, choose --template"):
        model.generate("A cow is here.")
    with pytest.raises(xlm.OptionError, match="fits several templates"):
        model.generate(RECORDS["qa"][0] | RECORDS["summary"][0])


def test_tasks_of_a_mixture_have_adapters_of_their_names(models, labelled):
    base = models["masked"]
    flags = QUICK | {"init": base.path, "task": "masked+classify", "train": labelled}
    model = xlm.train(**flags, adapter=["classify:4", "masked:4"])
    file = model.export("c.adapter", adapter="classify")
    assert base.classify("The dog.", adapter=file) == model.classify("The dog.")
    with pytest.raises(xlm.OptionError, match="by name: --adapter masked classify"):
        xlm.train(**flags, adapter=["a", "b"])

import logging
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


@pytest.fixture
def base(models):
    return models["causal"].path


def adapt(base, template, **flags):
    data = jsonl(f"{template}.jsonl", RECORDS[template])
    own = {"template": template, "train": data, "adapter": f"{template}:8", "savedir": template}
    return xlm.train(**QUICK | own | flags, init=base)


def answers(model, name, /, **options):
    """With their exact probabilities."""
    records = PROMPTS[name]
    return model.generate(records, max_new_tokens=5, **options), model.score(records, **options)


def base_weights(path):
    weights = state_of(path)["weights"]
    return {
        n: w for n, w in weights.items() if n.startswith("transformer.") and "adapters" not in n
    }


@pytest.mark.parametrize("family", ["ours", "gpt2", "bert"])
def test_a_fresh_adapter_changes_no_logit(models, published, corpus, family):
    path = models["causal"].path if family == "ours" else published(family)
    template = "translation" if family == "ours" else None  # whose markers the adapter embeds
    trainer = xlm.Trainer(init=path, adapter="new", template=template, train=corpus, device="cpu")
    (ours,), (plain,) = (
        trainer.network.eval().by_name.values(),
        xlm.load(path, device="cpu").tasks.values(),
    )
    tokens = torch.randint(10, 200, (2, 9))
    assert ours.transformer.adapter is not None
    assert torch.equal(ours(tokens), plain(tokens))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_base_stays_bit_for_bit_and_the_adapter_learns_and_resumes(base, optimizer):
    flags = {"optimizer": optimizer, "weight_decay": 0.5, "checkpoint_activations": True}
    adapt(base, "qa", **flags, savedir="whole")
    adapt(base, "qa", **flags, stop_after=1)
    first = state_of("qa")["weights"]
    xlm.train(re_training="qa", device="cpu")
    assert same_weights("whole", "qa")
    torch.testing.assert_close(base_weights("qa"), base_weights(base), atol=0, rtol=0)
    moved = {n for n, w in state_of("qa")["weights"].items() if not torch.equal(w, first[n])}
    assert (
        moved == first.keys() - base_weights(base).keys() > {"transformer.adapters._qa.rows.weight"}
    )


def test_another_adapter_leaves_the_first_as_it_was(base):
    expected = answers(adapt(base, "qa"), "qa")
    adapt("qa", "summary", stop_after=3)
    both = xlm.train(re_training="summary", device="cpu")
    assert both.adapters == ["qa", "summary"]
    assert answers(both, "qa", adapter="qa") == expected
    assert answers(both, "summary") == answers(both, "summary", adapter="summary")
    further = adapt("summary", "qa", savedir="further", lr=1e-12)
    assert [s.log_probability for s in answers(further, "qa")[1]] == pytest.approx(
        [s.log_probability for s in expected[1]]
    )
    assert answers(further, "summary", adapter="summary") == answers(both, "summary")
    thawed = adapt("qa", "qa", savedir="thawed", lr=1e-12, train_base=True)
    assert thawed.generate(PROMPTS["qa"], max_new_tokens=5, beam=1) == expected[0]
    with pytest.raises(xlm.OptionError, match="it is --adapter qa:8"):
        adapt("summary", "qa", adapter="qa:9")


def test_one_base_serves_several_files(base, cli):
    expected = {name: answers(adapt(base, name), name) for name in PROMPTS}
    for name in PROMPTS:
        assert cli("export", name, f"{name}.adapter", "--as", "adapter")[0] == 0
    model = xlm.load(base, device="cpu")
    plain = model.generate("The", seed=1)
    for name in [*PROMPTS, "qa"]:
        assert answers(model, name, adapter=f"{name}.adapter") == expected[name]
    assert model.generate("The", seed=1) == plain
    networks = [model.network(each) for each in (None, "qa.adapter", "summary.adapter")]
    assert len({each.transformer.embedding.weight.data_ptr() for each in networks}) == 1
    assert all("adapters" in n for n in torch.load("qa.adapter", weights_only=True)["weights"])
    flags = ["--checkpoint", base, "--adapter", "qa.adapter", "--max-new-tokens", 5]
    assert (
        cli("generate", *flags, "--input", jsonl("in.jsonl", PROMPTS["qa"]))[1].splitlines()
        == expected["qa"][0]
    )
    assert (
        "prompted/und"
        in cli(
            "evaluate", base, "--adapter", "qa.adapter", "--data", "qa.jsonl", "--metrics", "loss"
        )[1]
    )
    assert "exists" in cli("export", "qa", "qa.adapter", "--as", "adapter")[2]


def test_a_published_base_takes_its_adapter_and_another_is_refused(published, corpus, base):
    trained = xlm.train(**QUICK, init=published("gpt2"), train=corpus, adapter="style")
    trained.export("style.adapter", as_="adapter")
    model = xlm.load(published("gpt2"), device="cpu")
    assert (
        model.score("A dog.", adapter="style.adapter")
        == trained.score("A dog.")
        != model.score("A dog.")
    )
    nearly = xlm.train(**QUICK | {"max_update": 1}, init=published("gpt2"), train=corpus)
    for wrong in (xlm.load(base), nearly):
        with pytest.raises(xlm.CheckpointError, match=r"was trained on .* has other weights"):
            wrong.generate("A", adapter="style.adapter")
    whole = Path("style.adapter").read_bytes()
    for name, message in (
        (write("cut", whole[:-99]), "cut short"),
        (base, "not an xlm adapter"),
        ("nil", "is not a file"),
    ):
        with pytest.raises(xlm.XLMError, match=message):
            model.generate("A", adapter=name)
    with pytest.raises(xlm.CheckpointError, match="goes after --adapter"):
        xlm.load("style.adapter")


@pytest.mark.parametrize("task", ["masked", "translation", "classify"])
def test_the_other_tasks_take_adapters(models, corpus, labelled, task):
    base = models["masked"].path
    data = labelled if task == "classify" else corpus
    trained = xlm.train(**QUICK, init=base, task=task, train=data, adapter="a")
    torch.testing.assert_close(base_weights("checkpoints"), base_weights(base), atol=0, rtol=0)
    mounted = {"adapter": trained.export("a.adapter", as_="adapter")}
    prompt, options = "The <mask> dog." if task == "masked" else "The dog.", {"lang": "en"}
    assert models["masked"].generate(prompt, **mounted, **options) == trained.generate(
        prompt, **options
    )
    assert (models["masked"].embed(prompt, **mounted) == trained.embed(prompt)).all()
    assert task != "translation" or "<mask>" not in trained.generate("A <mask>.\tEin Hund.")
    assert (models["masked"].embed(prompt) != trained.embed(prompt)).any()


@pytest.mark.parametrize("train_base", [False, True])
def test_a_recipe_mixes_tasks_each_with_its_adapter(base, train_base, caplog):
    caplog.set_level(logging.INFO, "xlm")
    data = [f"{name}={jsonl(f'{name}.jsonl', RECORDS[name] * 3)}" for name in PROMPTS]
    recipe = f'template = ["qa", "summary"]\nadapter = ["qa:4", "summary:8"]\ntrain = {data}\n'
    flags = QUICK | {"preset": write("mix.toml", recipe), "init": base, "train_base": train_base}
    changed, before = set(), None
    for update in range(1, 6):
        xlm.train(**flags, re_training="auto", stop_after=update)
        now = state_of("checkpoints")["weights"]
        moved = (
            n for n in now if before and "adapters" in n and not torch.equal(now[n], before[n])
        )
        changed.add(frozenset(name.split(".")[2] for name in moved))
        before = now
    assert changed == {frozenset(), frozenset({"_qa"}), frozenset({"_summary"})}
    model = xlm.train(**flags, re_training="auto")
    name = "transformer.norm.weight"
    assert torch.equal(now[name], state_of(base)["weights"][name]) != train_base
    for name in PROMPTS:
        assert answers(model, name, template=name) == answers(model, name, adapter=name)
    assert {"prompted/qa/loss", "prompted/summary/loss"} <= model.evaluate(
        data, metrics=["loss"]
    ).keys()
    with pytest.raises(xlm.OptionError, match="choose --adapter among this model's: qa, summary"):
        model.export("a.adapter", as_="adapter")
    with pytest.raises(xlm.OptionError, match="for plain text, choose --template"):
        model.generate("A cow is here.")
    with pytest.raises(xlm.OptionError, match="fits several templates"):
        model.generate(RECORDS["qa"][0] | RECORDS["summary"][0])


def test_tasks_of_a_mixture_have_adapters_of_their_names(models, labelled):
    flags = QUICK | {"init": models["masked"].path, "task": "masked+classify", "train": labelled}
    model = xlm.train(**flags, adapter=["classify:4", "masked:4"])
    mounted = {"adapter": model.export("c.adapter", adapter="classify")}
    assert models["masked"].classify("The dog.", **mounted) == model.classify("The dog.")
    with pytest.raises(xlm.OptionError, match="by name: --adapter masked classify"):
        xlm.train(**flags, adapter=["a", "b"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"adapter": "a"}, "Name one with --init"),
        ({"adapter": "a:0", "init": "x"}, "a name and perhaps a width"),
        ({"train_base": True}, "is for --adapter"),
    ],
)
def test_mistakes_are_explained(base, flags, message):
    with pytest.raises(xlm.OptionError, match=message):
        xlm.train(**flags | ({"init": base} if "init" in flags else {}))


def test_a_frozen_base_with_language_embeddings_takes_no_new_language():
    with pytest.raises(xlm.OptionError, match="as in LANG=FILE, if it is one of: en, de"):
        adapt(ROOT / "tests/format1/checkpoint.pt", "summary")

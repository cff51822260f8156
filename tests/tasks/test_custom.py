"""A user's task, with flags, metrics and an evaluation of its own."""

import logging
import sys
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import SPECK, as_flags, metrics_of, same_weights, state_of, write
from xlm.cli import main


class Weighted(xlm.MaskedLM):
    class Options(xlm.MaskedLM.Options):
        weight: float = xlm.option(1.0, "of 100% of the loss", least=0)
        tags: tuple[str, ...] = xlm.option((), "anything", fixed=True, inherited=True)
        plain: bool = False

    metrics = (
        xlm.Metric("error_rate", lower_is_better=True, scale=1),
        xlm.Metric("rows", slow=True),
    )

    def losses(self, batch):
        ((name, loss),) = super().losses(batch).items()
        return {name: xlm.Loss(self.options.weight * loss.total, loss.count, counts=loss.counts)}

    def scores(self, feed, loss, targets, counts):
        return {"error_rate": 1 - int(counts["correct"]) / targets}

    def evaluate(self, corpus, request):
        return {"masked/en/rows": min(corpus.rows("en"), request.limit or 10**6)}


NAME = f"{__name__}:Weighted"


def test_the_class_trains_resumes_and_loads_with_its_flags(train):
    flags = {"task": ["causal", Weighted], "weight": 3, "tags": "a", "max_update": 8}
    train(**flags, savedir="whole")
    train(**flags | {"weight": 1}, savedir="other")
    train(**flags, stop_after=4)
    xlm.train(re_training="checkpoints", task=flags["task"], device="cpu")
    assert same_weights("whole", "checkpoints") and not same_weights("whole", "other")
    options = xlm.load("checkpoints", task=flags["task"]).tasks[NAME].options
    assert (options.weight, options.tags, options.plain) == (3.0, ("a",), False)
    with pytest.raises(xlm.OptionError, match=r"--tags .* cannot change when a run resumes"):
        xlm.train(re_training="checkpoints", task=flags["task"], tags="b")


def test_a_class_that_cannot_be_imported_and_a_built_in_one(train):
    class Local(xlm.CausalLM):
        pass

    model = train(task=[Local, xlm.MaskedLM], max_update=1)
    assert [type(task) for task in model.tasks.values()] == [Local, xlm.MaskedLM]
    assert state_of("checkpoints")["args"]["task"] == f"{__name__}:Local+masked"
    with pytest.raises(xlm.OptionError, match=r"a subclass of xlm\.Task"):
        train(task=int)


def test_a_scripts_class_is_stored_under_the_scripts_name(train, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "my_script.py", raising=False)
    train(task=type("Mine", (xlm.CausalLM,), {"__module__": "__main__"}), max_update=1)
    assert state_of("checkpoints")["args"]["task"] == "my_script:Mine"


def test_its_flags_are_on_the_command_line_and_in_presets(cli, corpus, capsys):
    command = ["train", *as_flags(**SPECK, train=corpus, max_update=1), "--weight", 2]
    assert cli(*command, "--plain", f"--task={NAME}")[0] == 0
    assert state_of("checkpoints")["args"]["plain"] is True
    again = ["train", "--preset", "checkpoints/options.toml", "--savedir", "again"]
    assert "never imported" in cli(*again)[2]
    assert cli(*again, "--task", NAME)[0] == 0
    assert same_weights("checkpoints", "again")
    assert "unknown argument '--weight'" in cli(*command)[2]
    assert "--weight must be at least 0" in cli(*command[:-1], -1, "--task", NAME)[2]
    with pytest.raises(SystemExit):
        main(["train", "--help", "--task", NAME])
    assert "of 100% of the loss (default: 1.0)" in capsys.readouterr().out


def test_its_checkpoint_serves_without_its_code(train, cli):
    train(task=Weighted, weight=2, tags="a", max_update=1, savedir="first")
    assert cli("vocab", "first")[0] == 0
    train(task="masked", init="first", max_update=1)
    assert "weight" not in state_of("checkpoints")["args"]
    train(task=Weighted, init="first", max_update=1)
    args = state_of("checkpoints")["args"]
    assert (args["weight"], args["tags"]) == (1.0, ["a"])


def test_its_flags_reach_every_stage_and_an_adapter(train, corpus):
    stages = "[[stage]]\nweight = 2\n[[stage]]\nweight = 5\nadapter = 'a:2'\n"
    flags = {"task": Weighted, "max_update": 4}
    train(**flags, preset=write("recipe.toml", stages), stop_after=2)
    model = xlm.train(task=Weighted, re_training="checkpoints", device="cpu")
    weights = [state_of(run)["args"]["weight"] for run in ("checkpoints/stage-1", "checkpoints")]
    assert weights == [2, 5]
    adapter = str(model.export(Path("a.adapter"), adapter="a"))
    base = xlm.load("checkpoints/stage-1", task=Weighted)
    assert base.evaluate(corpus, adapter=adapter) == model.evaluate(corpus)


def test_its_metrics_choose_the_best_and_are_shown(train, corpus, caplog, cli):
    caplog.set_level(logging.INFO, "xlm")
    best = "valid/masked/en/error_rate"
    model = train(task=Weighted, max_epoch=4, valid=corpus, valid_share=1, best_metric=best)
    rates = [row[best] for row in metrics_of("checkpoints") if best in row]
    assert state_of(model.path)["progress"]["scores"][best] == min(rates) < max(rates)
    assert f"en {rates[-1]:.1%}" in caplog.text.rpartition("error rate:")[2]
    assert "valid/masked/en/rows" not in metrics_of("checkpoints")[-1]  # slow, and not asked for
    assert model.evaluate(corpus, metrics="rows") == {"masked/en/rows": 200}
    asked = ["evaluate", "checkpoints", "--task", NAME, "--data", corpus, "--metrics"]
    assert f"error rate {min(rates):.1%}" in cli(*asked, "error_rate")[1]
    assert "error_rate, rows, not 'errors'" in cli(*asked, "errors")[2]
    train(task=Weighted, max_update=1, valid=corpus, best_metric="masked/en/rows")
    assert metrics_of("checkpoints")[-1]["valid/masked/en/rows"] == 200


def test_a_module_is_built_with_its_flags(tokenizer):
    assert Weighted(tokenizer, layers=1, weight=2).options.weight == 2
    with pytest.raises(xlm.OptionError, match="unknown option 'weight'"):
        xlm.MaskedLM(tokenizer, layers=1, weight=2)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [("dropout", float, "--dropout, which is a flag already"), ("where", Path, "one of the types")],
)
def test_a_bad_declaration_is_explained(tokenizer, name, kind, message):
    options = type("Options", (xlm.Task.Options,), {"__annotations__": {name: kind}, name: None})
    with pytest.raises(xlm.OptionError, match=message):
        type("Bad", (xlm.CausalLM,), {"Options": options})(tokenizer)


def test_slips_of_a_first_task_are_explained(tokenizer, cli, train):
    options = type("Options", (), {"rate": xlm.option(0.1, "a rate")})
    with pytest.raises(xlm.OptionError, match=r"must subclass xlm\.Task\.Options"):
        type("Bad", (xlm.CausalLM,), {"Options": options})(tokenizer)
    assert "as in span:Span" in cli("train", "--task", "span.py:Span")[2]
    assert "repeat --task" in cli("train", "--re-training", "run", "--swaps", "2")[2]
    with pytest.warns(xlm.XLMWarning, match="two tasks call their batches masked/"):
        train(task=["masked", Weighted], max_update=1)


def test_an_auxiliary_loss_is_no_part_of_a_texts_score(train, monkeypatch):
    model = train(task=Weighted, max_update=1)
    plain, losses = model.score("The dog sleeps."), Weighted.losses
    monkeypatch.setattr(
        Weighted, "losses", lambda *both: losses(*both) | {"extra/en": xlm.Loss(torch.ones(()), 1)}
    )
    assert model.score("The dog sleeps.") == plain

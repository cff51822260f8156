"""A program that was written against the release keeps working."""

import json
import pickle

import pytest
import torch

import xlm
from tests.release.freeze import interface
from tests.support import ROOT, SPECK, metrics_of, needs
from xlm.registry import TASKS

pytestmark = needs("classify", "prompted", "table")

RELEASED = json.loads((ROOT / "tests/format1/runs/interface.json").read_text())
SHAPE = {name: SPECK[name] for name in ("embed_dim", "hidden_dim", "layers", "heads")}


@pytest.fixture(scope="module")
def today():
    return interface()


def test_every_flag_and_name_still_exists(today):
    assert len(RELEASED) > 500
    assert [name for name in RELEASED if name not in today] == []


def test_flags_take_the_same_values_and_options_have_the_same_defaults(today):
    flags = [name for name in RELEASED if name.startswith(("xlm ", "options."))]
    assert {name: today[name] for name in flags} == {name: RELEASED[name] for name in flags}


def test_parameters_keep_their_names_places_and_defaults(today):
    for name in RELEASED:
        if not name.startswith(("xlm ", "options.")):
            old, new = RELEASED[name], today[name]
            assert [parameter for parameter in new if parameter in old] == old, name
            placed = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
            assert new[: len(placed)] == placed, name
            assert all(p in old or p[2] or "VAR" in p[1] for p in new), name


def test_every_task_takes_every_flag_and_pickles(tokenizer):
    task = xlm.MaskedLM(tokenizer, **SHAPE, labels=["a", "b"], table_rows=2, template=[])
    assert (task.options.labels, task.options.table_rows) == (("a", "b"), 2)
    assert pickle.loads(pickle.dumps(task.options)) == task.options


def test_tasks_say_what_they_read():
    kinds = ("pairs", "labels", "records", "tables")
    tasks = (xlm.TranslationLM, xlm.Classifier, xlm.PromptedLM, xlm.TableLM, xlm.MaskedLM)
    for place, task in enumerate(tasks):
        assert [getattr(task, f"reads_{k}") for k in kinds] == [n == place for n in range(4)]


class OnPairs(xlm.CausalLM):
    """With attributes whose names a later Task may use too."""

    reads_pairs = True
    data, metrics = ("mine",), None

    def evaluate(self):
        raise AssertionError("this is the user's own method")

    def feeds(self, corpus):
        assert corpus.language_pairs == [("en", "de")]
        return super().feeds(corpus)


class OnLabels(xlm.CausalLM):
    reads_labels = "classify" in TASKS

    def feeds(self, corpus):
        (table,) = corpus.labelled()
        assert sorted(table.names) == ["long", "short"]
        assert len(table.texts[0]) == len(table.ids) == corpus.rows("en")
        assert not [*corpus.templated(), *corpus.sheets()]
        return super().feeds(corpus)


def test_a_task_that_says_what_it_reads_gets_it(train, pairs, labelled, tmp_path):
    for side, language in enumerate(("en", "de")):
        (tmp_path / f"a.{language}").write_bytes("\n".join(p[side] for p in pairs).encode())
    model = train(task=f"{__name__}:OnPairs", train=["a.en", "a.de"], max_update=1)
    assert "causal/de/loss" in model.evaluate(["a.en", "a.de"])
    train(task=f"{__name__}:OnLabels", train=labelled, max_update=1)
    assert "valid/causal/en/loss" in metrics_of("checkpoints")[-1]


def test_an_overridden_helper_is_still_used(tokenizer):
    class Opened(xlm.CausalLM):
        def opening(self):
            return [self.tokenizer.bos_id]

    task = Opened(tokenizer, **SHAPE)
    assert task.around_sentence() == ([tokenizer.bos_id], ())
    assert task.segments(torch.zeros(1, 2), "und") is None


def test_every_public_name_resolves():
    assert all(getattr(xlm, name).__module__.startswith("xlm.") for name in xlm.__all__)

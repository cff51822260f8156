"""The search for outputs that have given phrases."""

import pytest
import torch

from xlm.decoding.phrases import Phrases, with_phrases
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate

KNOWN = {"one": [40, 41, 42], "two": [43], "three": [44, 40]}


def found_in(ids, known=KNOWN):
    found = set()
    for name, phrase in known.items():
        if any(ids[start : start + len(phrase)] == phrase for start in range(len(ids))):
            found.add(name)
    return found


def wanting(*names):
    return Phrases({name: [KNOWN[name]] for name in names}, found_in)


@pytest.fixture
def write(models):
    task = models["causal"].tasks["causal"]

    @torch.no_grad()
    def run(phrases, max_new=30, **settings):
        search = Search(task.tokenizer.eos_id, **settings)
        prompt = Prompt([7, 8], max_new=max_new)
        (free,) = generate(task.transformer, [prompt], search, 8)
        return free, with_phrases(free, task.transformer, prompt, search, phrases)

    return run


@pytest.mark.parametrize("names", [["two"], ["one", "two", "three"]])  # the second is a wide beam
@pytest.mark.parametrize(
    "settings", [{}, {"beam": 4, "samples": 3}, {"temperature": 1, "samples": 2}]
)
def test_outputs_have_the_phrases_and_the_models_own_probability(models, write, names, settings):
    free, outputs = write(wanting(*names), **settings)
    assert all(found_in(output.ids) != set(names) for output in free)
    assert len({tuple(output.ids) for output in outputs}) == len(free)
    task = models["causal"].tasks["causal"]
    for ids, log_probability in outputs:
        assert found_in(ids) == set(names)
        tokens = torch.tensor([[7, 8, *ids, task.tokenizer.eos_id]])
        log_probs = task.transformer.logits(task.transformer(tokens)).log_softmax(-1)[0]
        expected = log_probs[1:-1].gather(1, tokens[0, 2:, None]).sum()
        assert log_probability == pytest.approx(expected.item(), abs=1e-2)


def test_an_output_that_complies_is_kept(write):
    free, outputs = write(wanting())
    assert outputs == free


def test_a_phrase_that_is_not_wanted_is_avoided(write):
    (free,), _ = write(wanting())
    made_up = {"made up": free.ids[:1]}
    _, (output,) = write(Phrases({}, lambda ids: found_in(ids, made_up)))
    assert free.ids[0] not in output.ids


def test_the_length_limit_holds(write):
    _, (fitting,) = write(wanting("one", "two"), max_new=4)
    assert sorted(fitting.ids) == [40, 41, 42, 43]
    _, (cut,) = write(wanting("one", "two"), max_new=2)
    assert len(cut.ids) == 2
    assert found_in(cut.ids) == {"two"}

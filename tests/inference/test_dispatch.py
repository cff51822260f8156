"""Which task answers a prompt."""

import json

import pytest

import xlm
from xlm.tasks.batch import Output


class Shouting(xlm.CausalLM):
    """It does something of its own with some prompts, and leaves the rest to other tasks."""

    def job(self, prompt, options):
        return "shout" if prompt.endswith("!") else None

    def respond(self, job, requests, options):
        return [[Output(request.text.upper(), {"job": job})] for request in requests]


def test_a_custom_job_is_served_beside_a_built_in_one(train, cli):
    model = train(task=[Shouting, "masked"], max_update=1)
    shouted, filled = model.generate(["a dog!", "A <mask>."])
    assert shouted == "A DOG!"
    assert filled == model.fill("A <mask>.").text

    task = "+".join(model.tasks)
    _, output, _ = cli("generate", "--task", task, "--prompt", "a dog!", "--format", "jsonl")
    assert json.loads(output) == {"text": "A DOG!", "job": "shout"}


@pytest.mark.parametrize(
    ("method", "text", "needed"),
    [
        ("translate", "A dog.", "translation"),
        ("fill", "A <mask>.\tEin Hund.", "translation"),
        ("classify", "A dog.", "classify"),
        ("tag", "A dog.", "tag"),
        ("generate", '{"name": "Rex"}', "prompted"),
        ("generate", '{"header": [""], "rows": [["Rex"]]}', "table"),
    ],
)
def test_a_method_that_the_model_lacks_names_the_task_to_train(models, method, text, needed):
    advice = f"It can fill masks .* xlm train --task {needed} "
    with pytest.raises(xlm.CheckpointError, match=advice):
        getattr(models["masked"], method)(text)


def test_an_ensemble_serves_only_the_call_that_names_it(train):
    first = train(max_update=1, savedir="first")
    second = train(max_update=20, tokenizer=str(first.path), savedir="second")

    def log_probability(**options):
        ((output,),) = first.dispatcher(temperature=0, max_new_tokens=3, **options)(["The"])
        return output.details["log_probability"]

    alone = log_probability()
    assert log_probability(ensemble=[second.path]) != pytest.approx(alone, abs=0.01)
    assert log_probability() == alone

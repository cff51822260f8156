import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import xlm
from tests.records import RECORDS, SOUNDS, target_of
from tests.support import SPECK, jsonl, metrics_of, same_weights, state_of, write
from xlm.prompted.task import PromptedLM

LEARNER = SPECK | {"embed_dim": 32, "hidden_dim": 64, "layers": 2, "dropout": 0, "show_samples": 0}
LEARNER |= {"vocab_size": 400, "batch_tokens": 512}
SHORT = """
field = [
    {name = "source", marker = "<source>", limit = 12},
    {name = "target", marker = "<sound>", limit = 12, target = true},
]
"""
SEVERAL = """
add-markers = true
[[field]]
name = "source"
marker = "<source>"
[[field]]
name = "sound"
marker = "<sound>"
target = true
[[field]]
name = "place"
marker = "<place>"
target = true
"""


def learn(template, records, updates=60, **flags):
    """Train in few epochs, since each one's end costs a validation and a save."""
    run = {
        "template": template,
        "train": jsonl("train.jsonl", records * 30),
        "valid": jsonl("valid.jsonl", records),
        "train_on_all": True,
        "max_update": updates,
    }
    return xlm.train(**LEARNER | run | flags)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("teacher")
        patch.chdir(folder)
        return learn("translation", RECORDS["translation"], savedir=folder / "run")


@pytest.mark.parametrize("template", RECORDS)
def test_each_template_learns_and_round_trips(template, cli):
    records = RECORDS[template]
    learn(template, records, 120 if "sparql" in template else 60)
    status, output, _ = cli("generate", "--input", "valid.jsonl", "--format", "jsonl", "--beam", 1)
    rows = list(map(json.loads, output.splitlines()))
    assert status == 0
    for row, record in zip(rows, records, strict=True):
        assert list(row["fields"].values()) == [row["text"]] == [target_of(record)]


def test_only_the_target_has_a_loss(teacher):
    task = teacher.tasks["prompted"]
    record = {"source": "dog here", "target": "barks"}
    (batch,) = task.scoring_batches(json.dumps(record), xlm.config.GenerateOptions())
    expected = [*teacher.tokenizer.encode("barks"), teacher.tokenizer.eos_id]
    assert batch.targets[batch.targets >= 0].tolist() == expected
    assert teacher.score(record).perplexity < 1.2
    assert teacher.score(record | {"target": "moos"}).perplexity > 1.2


def test_a_prompt_is_a_dict_json_or_plain_text(teacher, cli):
    prompts = [{"src": "cow here"}, '{"source": "cat here"}', "hen here"]
    assert teacher.generate(prompts) == ["moos", "purrs", "clucks"]
    lines = write("in.jsonl", '{"source": "dog"}\n\n{"sorce": "dog"}\n')
    status, output, errors = cli("generate", "--checkpoint", teacher.path, "--input", lines)
    assert (status, output) == (2, "")
    assert "input line 3: the record lacks the field 'source' or 'src'" in errors
    with pytest.raises(xlm.DataError, match="plain text of the form SOURCE"):
        teacher.generate("dog here\tbarks")
    with pytest.raises(xlm.OptionError, match="this model has translation"):
        teacher.generate("dog here", template="qa")


def test_a_student_does_not_overwrite_its_teacher(teacher):
    records = RECORDS["translation"]
    with pytest.raises(xlm.OptionError, match="would replace its --teacher"):
        learn("translation", records, teacher=teacher.path, savedir=teacher.path.parent)


@pytest.mark.parametrize("adapted", [False, True])
def test_several_targets_are_split_and_markers_added(teacher, adapted, cli):
    records = []
    for record in RECORDS["translation"]:
        records.append({"source": record["source"], "sound": record["target"], "place": "here"})
    flags = {}
    if adapted:
        flags = {"init": teacher.path, "adapter": "two", "lr": 0.01, "vocab_size": None}
    model = learn(write("two.toml", SEVERAL), records, 80, **flags)
    Path("two.toml").unlink()
    _, output, _ = cli("generate", "--prompt", "cow there", "--format", "jsonl")
    row = json.loads(output)
    assert row["fields"] == {"sound": "moos", "place": "here"}
    # Decoding adds the same embeddings as training does. The bound allows for float32 rounding in
    # each of the few tokens' log-probabilities.
    score = model.score({"source": "cow there", **row["fields"]})
    assert row["log_probability"] == pytest.approx(score.log_probability, abs=1e-4)
    assert model.generate("cow there", repetition_penalty=1.1) == "moos\there"
    refusal = "no place for" if adapted else "adds the embeddings of markers"
    with pytest.raises(xlm.XLMError, match=refusal):
        model.export("out")


@pytest.mark.parametrize(
    "flags",
    [
        {"trim_vocab": True, "extend_vocab": 5},
        {"freeze": ["embeddings", "1"]},
        {"lang_embed": True},
    ],
)
def test_templates_go_with_other_ways_of_fine_tuning(models, flags):
    start = {} if "lang_embed" in flags else {"init": models["causal"].path, "vocab_size": None}
    shape = {"embed_dim": 16, "hidden_dim": 24, "lr": 0.03, "columns": ["b", "a"]}
    model = learn("translation", [{"a": "dog", "b": "cat"}], 30, **start, **shape, **flags)
    assert model.score({"a": "dog", "b": "cat"}) == model.score({"source": "cat", "target": "dog"})
    first, *_, last = metrics_of("checkpoints")
    assert last["valid/loss"] < first["valid/loss"]


def test_tags_alone_can_carry_the_answer():
    records = [{"question": "a b", "pos": ["X", tag], "sparql": SOUNDS[tag]} for tag in SOUNDS]
    model = learn("sparql", records, batch_tokens=256)
    assert model.generate(records) == list(SOUNDS.values())
    untagged = {"question": "a b"}
    assert model.generate(untagged | {"pos": ["Y", "Z"]}) == model.generate(untagged)


def test_a_records_examples_are_held_out_together_and_resume_is_exact(caplog):
    caplog.set_level(logging.INFO, "xlm")
    records = [{"dialogue": [f"hi {n}", "a", "b", "c", "d", "e"]} for n in range(100)]
    flags = SPECK | {"template": "dialogue", "train": jsonl("a.jsonl", records), "max_epoch": 2}
    xlm.train(**flags, savedir="whole")
    assert "294 examples" in caplog.text and '{"dialogue": ["hi ' in caplog.text
    xlm.train(**flags, stop_after=3)
    xlm.train(**flags, re_training="auto")
    assert same_weights("whole", "checkpoints")
    assert xlm.train(preset="whole/options.toml", device="cpu", savedir="again")
    assert same_weights("whole", "again")


def test_an_imported_model_learns_and_exports(published):
    data = jsonl("a.jsonl", RECORDS["translation"])
    short = write("t.toml", SHORT)
    with pytest.raises(xlm.OptionError, match="Lower the template's limits"):
        xlm.train(init=published("gpt2"), template="summary", train=data)
    model = xlm.train(
        init=published("gpt2"), template=short, train=data, max_update=3, device="cpu"
    )
    folder = model.export("out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = their_tokenizer("<source> dog here<sound>", return_tensors="pt")
    written = theirs.generate(**ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)[0, -3:]
    ours = model.generate("dog here", beam=1, max_new_tokens=3, min_new_tokens=3)
    assert ours == model.tokenizer.decode(written).strip()


def test_a_teacher_replaces_the_training_targets_but_not_the_validations(teacher, monkeypatch):
    records = [record | {"target": "sleeps"} for record in RECORDS["translation"]]
    shutil.copy(teacher.path, "teacher.pt")
    flags = {
        "train": jsonl("few.jsonl", records),
        "teacher": "teacher.pt",
        "tokenizer": teacher.path,
        "vocab_size": None,
    }
    learn("translation", records, **flags, stop_after=2, cache_dir="cache")
    with monkeypatch.context() as patch:
        patch.setattr(PromptedLM, "write_targets", lambda *_: pytest.fail("it was cached"))
        for entry in Path("cache").glob("[tr][oe]*-*/"):  # the tokens and the records
            shutil.rmtree(entry)
        student = xlm.train(re_training="checkpoints", device="cpu")
    last = xlm.load(student.path.with_name("checkpoint_last.pt"), device="cpu")
    assert last.generate(records) == list(map(target_of, RECORDS["translation"]))
    assert metrics_of(student.path.parent)[-1]["valid/loss"] > 3


def test_a_translator_teaches_one_direction(train, models, caplog):
    flags = {"task": "translation", "teacher": models["translation"].path, "max_update": 2}
    with pytest.raises(xlm.OptionError, match="Say which with --directions"):
        train(**flags)
    train(**flags, directions="en-de", savedir="taught")
    train(**flags | {"teacher": None}, directions="en-de")
    taught = state_of("taught")["languages"]["counts"]
    plain = state_of("checkpoints")["languages"]["counts"]
    assert torch.equal(taught[0], plain[0]) and not torch.equal(taught[1], plain[1])


def test_scores_use_every_reference(teacher):
    rows = "source,target\ndog here,howls\ndog here,barks\ncat here,hisses\n"
    scores = teacher.evaluate(
        write("a.csv", rows), metrics=["chrf", "rouge", "answer_f1", "exact_match"]
    )
    for metric in ("rouge1", "answer_f1", "exact_match"):
        assert scores[f"prompted/und/{metric}"] == 50
    assert "nrefs:var" in scores["prompted/und/chrf_signature"]
    assert {"prompted/und/bleu", "prompted/und/perplexity"} <= teacher.evaluate("a.csv").keys()


def test_a_written_score_can_choose_the_best():
    learn("qa", RECORDS["qa"], 80, valid_updates=10, best_metric="prompted/und/answer_f1")
    rows = metrics_of("checkpoints")
    perfect = [row for row in rows if row["valid/prompted/und/answer_f1"] == 100]
    # Of equal scores, the one with the lower loss is chosen.
    later_updates = [row["update"] for row in perfect[1:]]
    assert state_of("checkpoints/checkpoint_best.pt")["iteration"] in later_updates


def test_token_f1_has_its_floor_beside_it(teacher):
    query = RECORDS["sparql"][0]
    record = {"source": "dog", "target": query["sparql"], "entities": query["entities"]}
    scores = teacher.evaluate(jsonl("a.jsonl", [record]), metrics=["token_f1"])
    assert scores["prompted/und/token_f1"] < 25 < scores["prompted/und/token_f1_floor"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "prompted"}, "needs a --template: data-to-text"),
        ({"template": "dialog"}, "Did you mean dialogue"),
        ({"template": "qa", "task": "masked"}, "is for --task prompted"),
        ({"template": ["qa", "summary"]}, "Name the data after its template"),
        ({"teacher": "a.pt"}, "--teacher is for"),
    ],
)
def test_mistakes_are_explained(train, flags, message):
    with pytest.raises(xlm.XLMError, match=message):
        train(**flags)


def test_filling_masks_is_refused_by_name(teacher):
    with pytest.raises(xlm.CheckpointError, match="not trained to fill masks"):
        teacher.fill("A <mask>.")


def test_a_query_uses_each_given_entity_unless_the_training_queries_choose():
    records = RECORDS["sparql-masked"]
    asked = {"question": "Is a dog here or at home?", "entities": ["Here", "At_Home"]}
    learn("sparql-masked", records, 120, savedir="all")
    model = xlm.load("all")
    for settings in ({}, {"beam": 1}, {"temperature": 1.0}):
        query = model.generate(asked, **settings)
        assert "Here" in query
        assert "At_Home" in query
        assert "ENT" not in model.generate(asked | {"entities": ["Here"]}, **settings)

    choosing = [record | {"entities": [*record["entities"], "Zoo"]} for record in records]
    model = learn("sparql-masked", choosing, 120, savedir="some")
    assert not model.tasks["prompted"].options.use_placeholders
    assert "Zoo" not in model.generate(choosing[0])

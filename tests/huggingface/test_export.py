"""An exported model computes in transformers what it does in xlm, or the export is refused."""

import errno
import json
import random
from pathlib import Path

import dill
import pytest
import sentencepiece
import torch
import transformers
from sentence_transformers import SentenceTransformer

import xlm
from tests.huggingface.published import TEXT, assert_same_logits, only_task, open_folder, tlm_ids
from tests.support import TASKS, snapshot, write
from xlm.loading import load_vocabulary

# Texts on which Python, sentencepiece and tokenizers tend to disagree.
ODD = ["x² ½ tʰa น้ำ नेपाली 🙂", "Ko\u0308ln  und\tΟΔΟΣ ΣΑΣ", "a\x1fb\xa0c <0x41>", "aaaaa eee....."]
TEXTS = [*TEXT[:20], *ODD]


def framed(task, text):
    """The ids of a text, with the special tokens that were around it in training."""
    ids = task.tokenizer.encode(text, continued=task.layout.verbatim)
    opening = task.layout.opening()
    if isinstance(task, xlm.TranslationLM):
        return [*ids, task.tokenizer.eos_id]
    if isinstance(task, xlm.MaskedLM):
        return [*opening, *ids, *opening]
    return [*opening, *ids]


# The same computation


@pytest.mark.parametrize("task_name", TASKS)
def test_the_export_has_the_same_ids_and_logits_and_can_be_imported(models, task_name, cli):
    model = models[task_name]
    status, _, _ = cli("export", model.path, "out")
    assert status == 0
    if task_name == "causal":
        hf_model = transformers.AutoModelForCausalLM.from_pretrained("out")
    else:
        hf_model = transformers.AutoModelForMaskedLM.from_pretrained("out")
    _, hf_tokenizer = open_folder("out")

    task = only_task(model)
    rows = [framed(task, text) for text in TEXTS]
    assert hf_tokenizer(TEXTS).input_ids == rows
    assert hf_tokenizer.decode(framed(task, ODD[0]), skip_special_tokens=True) == ODD[0]
    assert_same_logits(task, hf_model, rows)

    imported = xlm.load("out")
    assert imported.tokenizer.tokens == model.tokenizer.tokens
    assert_same_logits(only_task(imported), hf_model, rows)


@pytest.mark.parametrize(
    "flags",
    [
        {"tokenizer": "word"},
        {"tokenizer": "char"},
        {"tokenizer": "char", "lines": "document"},
        {"tokenizer": "unigram"},
        {"lines": "document"},
        {"tied_embed": False},
        {"architecture": "gpt2", "task": "causal"},
        {"architecture": "bert"},
        {"architecture": "bert", "task": "causal"},
        {"architecture": "distilbert", "layers": 2},
        {"architecture": "modernbert", "layers": 2},
        {"architecture": "xlm", "hidden_dim": 64, "task": "causal", "lang_embed": True},
        {"architecture": "xlm", "hidden_dim": 64, "tied_embed": False},
    ],
    ids=lambda flags: "-".join(str(value) for value in flags.values()),
)
def test_other_vocabularies_and_architectures_export(train, flags):
    text_file = write("text.txt", "\n".join(TEXT + ODD[:2]))
    model = train(**{"task": "masked", "train": [text_file], "max_update": 3} | flags)
    hf_model, hf_tokenizer = open_folder(model.export("out"))
    task = only_task(model)
    rows = [framed(task, text) for text in TEXTS]
    assert hf_tokenizer(TEXTS).input_ids == rows
    assert_same_logits(task, hf_model, rows)


def test_the_fill_mask_pipeline_agrees_with_a_masked_model(models):
    model = models["masked"]
    pipeline = transformers.pipeline("fill-mask", str(model.export("out")))
    (expected,) = pipeline("The old <mask>.", top_k=1)
    best = model.fill("The old <mask>.").candidates[0][0]
    assert best.token == expected["token_str"]
    assert best.probability == pytest.approx(expected["score"], rel=1e-4)  # as for the logits


def test_a_translators_export_frames_a_pair_as_training_did(models):
    model = models["translation"]
    pipeline = transformers.pipeline("fill-mask", str(model.export("out")))
    assert pipeline.tokenizer(TEXT[0], TEXT[1]).input_ids == tlm_ids(model, TEXT[0], TEXT[1])
    assert len(pipeline("The old <mask>.", top_k=3)) == 3


@pytest.mark.parametrize("task_name", ["masked", "translation"])
def test_an_encoder_takes_a_classifiers_head_and_embeds_sentences(models, task_name):
    folder = str(models[task_name].export("out"))
    task = only_task(models[task_name])
    tokens = torch.tensor([framed(task, "The dog.")])
    states = task.transformer(tokens, prefix=task.layout.prefix(tokens)).detach()

    auto_classifier = transformers.AutoModelForSequenceClassification
    classifier = auto_classifier.from_pretrained(folder, num_labels=3)
    torch.testing.assert_close(classifier.base_model(tokens).last_hidden_state, states)
    assert classifier(tokens).logits.shape == (1, 3)

    # The longer text makes the first one padded.
    vectors = SentenceTransformer(folder, device="cpu").encode(["The dog.", " ".join(TEXT[:2])])
    torch.testing.assert_close(torch.from_numpy(vectors[0]), states[0].mean(0))


# The tokenizer


def test_exported_merges_split_any_text_as_sentencepiece_does(models):
    tokenizer = models["causal"].tokenizer
    _, hf_tokenizer = open_folder(models["causal"].export("out"))
    learnt_pieces = tokenizer.decode(range(262, 400)).split()  # after the specials and the bytes
    fragments = [*learnt_pieces, *"  eenn.\t\né漢"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(fragments, k=12)).strip() for _ in range(500)]
    expected = [tokenizer.encode(text) for text in texts]
    assert hf_tokenizer(texts, add_special_tokens=False).input_ids == expected


def foreign_sentencepiece(**settings):
    """Train a vocabulary with sentencepiece's defaults, which normalize more than xlm's."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_prefix="foreign",
        model_type="bpe",
        vocab_size=200,
        minloglevel=2,
        **settings,
    )
    return "foreign.model"


def test_a_foreign_sentencepiece_model_exports(train):
    model = train(tokenizer=foreign_sentencepiece(), max_update=1)
    _, hf_tokenizer = open_folder(model.export("out"))
    texts = [*TEXTS, "  Ｔhe   ﬁsh  "]
    expected = [model.tokenizer.encode(text) for text in texts]
    assert hf_tokenizer(texts, add_special_tokens=False).input_ids == expected


def test_user_defined_symbols_are_refused(train):
    model = train(tokenizer=foreign_sentencepiece(user_defined_symbols=["<br>"]), max_update=1)
    with pytest.raises(xlm.CheckpointError, match="user-defined"):
        model.export("out")


def test_turkish_capitals_get_the_same_ids_from_every_file(train):
    model = train(train=write("a.txt", "iyi bir ışık ırmak\n"), tokenizer="word", max_update=1)
    text = "İyi bir Işık IRMAK"
    ids = model.tokenizer.encode(text)
    assert model.tokenizer.unk_id not in ids

    _, hf_tokenizer = open_folder(model.export("out"))
    assert hf_tokenizer(text, add_special_tokens=False).input_ids == ids

    field = dill.loads(Path("checkpoints/text.field").read_bytes())
    assert [field.vocab.stoi[word] for word in field.preprocess(text)] == ids
    field_tokenizer, _ = load_vocabulary("checkpoints/text.field")
    assert field_tokenizer.fingerprint == model.tokenizer.fingerprint


# The model card


def test_the_cards_example_writes_what_xlm_writes(models, capsys):
    card = (models["causal"].export("out") / "README.md").read_text("utf-8")
    example = card.partition("```python")[2].partition("```")[0]
    exec(example.replace("PATH_OR_NAME", "out").replace("…", "The old"))
    expected = models["causal"].generate("The old", max_new_tokens=20, temperature=0)
    assert expected != "The old"
    assert capsys.readouterr().out == expected + "\n"


def test_the_card_and_the_command_say_what_it_is_and_cannot_do(models, cli):
    _, _, log = cli("export", models["translation"].path, "out")
    card = Path("out/README.md").read_text("utf-8")
    assert "does not translate" in log
    assert "does not translate" in card
    assert 'language: ["en", "de"]' in card
    assert "90% of batches translate" in card

    loss = torch.load(models["translation"].path)["best_loss"]
    assert f"| `valid/loss` | {loss:.3f} |" in card
    assert "valid/tlm/en-de/loss" in card
    assert "auto_map" not in json.loads(Path("out/config.json").read_bytes())


# Refusals


def test_a_model_that_could_be_two_things_must_be_told_which(train, cli):
    train(task="causal+masked", max_update=2)
    status, _, error = cli("export", "checkpoints", "out")
    assert status == 2
    assert "--as causal or --as masked. Choose one." in error

    _, _, log = cli("export", "checkpoints", "out", "--as", "causal")
    assert "does not fill masks" in log


def test_a_model_is_not_exported_as_what_it_has_not_learnt(models, cli):
    _, _, error = cli("export", models["masked"].path, "out", "--as", "causal")
    assert "so it exports --as masked" in error


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"lang_embed": True}, "language embeddings"),
        ({"architecture": "gpt2", "task": "masked"}, "no masked class for gpt2"),
        ({"architecture": "xlm"}, "four times --embed-dim"),
    ],
)
def test_what_would_not_be_exact_is_refused(train, flags, reason):
    model = train(max_update=1, **flags)
    with pytest.raises(xlm.CheckpointError, match=reason):
        model.export("out")
    assert not Path("out").exists()


@pytest.fixture
def earlier_export(models):
    """The files of a folder `out` that holds a causal model and a user's notes."""
    models["causal"].export("out")
    write("out/notes.txt", "mine")
    return snapshot("out")


def test_an_export_replaces_nothing_unasked(models, earlier_export):
    with pytest.raises(xlm.StorageError, match="--overwrite"):
        models["masked"].export("out")
    with pytest.raises(xlm.StorageError, match="is a file"):
        models["masked"].export("out/notes.txt")
    assert snapshot("out") == earlier_export


def test_an_export_that_fills_the_disk_replaces_nothing(models, earlier_export, monkeypatch):
    flushed = []

    def fail_at_the_third_file(descriptor):
        flushed.append(descriptor)
        if len(flushed) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_at_the_third_file)
    with pytest.raises(xlm.StorageError, match="Free some space"):
        models["masked"].export("out", overwrite=True)
    assert snapshot("out") == earlier_export


def test_overwriting_removes_the_earlier_models_files_and_no_others(models, earlier_export):
    models["masked"].export("out", overwrite=True)
    assert earlier_export.keys() - snapshot("out").keys() == {Path("out/generation_config.json")}
    assert list(xlm.load("out").tasks) == ["masked"]

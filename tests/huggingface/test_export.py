import json
import random
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from sentence_transformers import SentenceTransformer

import xlm
from tests.huggingface.published import TEXT, assert_same_logits, open_folder
from tests.support import TASKS, snapshot, write
from xlm.loading import load_vocabulary

ODD = ["x² ½ tʰa น้ำ नेपाली 🙂", "Ko\u0308ln  und\tΟΔΟΣ ΣΑΣ", "a\x1fb\xa0c <0x41>", "aaaaa eee....."]
TEXTS = [*TEXT[:20], *ODD]


def framed(task, text):
    ids, opening = (
        task.tokenizer.encode(text, continued=task.layout.verbatim),
        task.layout.opening(),
    )
    if isinstance(task, xlm.TranslationLM):
        return [*ids, task.tokenizer.eos_id]
    return opening + ids + (opening if task.exports_as == "masked" else [])


@pytest.mark.parametrize("task", TASKS)
def test_the_export_has_our_ids_and_logits_and_comes_back(models, task, cli):
    assert cli("export", models[task].path, "out")[0] == 0
    auto = (
        transformers.AutoModelForCausalLM if task == "causal" else transformers.AutoModelForMaskedLM
    )
    theirs, (_, tokenizer) = auto.from_pretrained("out"), open_folder("out")
    rows = [framed(models[task].tasks[task], text) for text in TEXTS]
    assert tokenizer(TEXTS).input_ids == rows
    assert tokenizer.decode(rows[-4], skip_special_tokens=True) == ODD[0]
    assert_same_logits(models[task].tasks[task], theirs, rows)
    (again,) = xlm.load("out").tasks.values()
    assert again.tokenizer.tokens == models[task].tokenizer.tokens
    assert_same_logits(again, theirs, rows)


def test_the_cards_example_writes_what_we_write(models, capsys):
    card = (models["causal"].export("out") / "README.md").read_text("utf-8")
    example = card.partition("```python")[2].partition("```")[0]
    exec(example.replace("PATH_OR_NAME", "out").replace("…", "The old"))
    ours = models["causal"].generate("The old", max_new_tokens=20, temperature=0)
    assert capsys.readouterr().out.removesuffix("\n") == ours != "The old"


@pytest.mark.parametrize("task", ["masked", "translation"])
def test_an_encoder_fills_masks_classifies_and_embeds(models, task):
    model, folder = models[task], str(models[task].export("out"))
    ours = model.tasks[task]
    pipeline = transformers.pipeline("fill-mask", folder)
    if task == "masked":
        (best,) = pipeline("The old <mask>.", top_k=1)
        found = model.fill("The old <mask>.").candidates[0][0]
        assert (best["token_str"], best["score"]) == (found.token, pytest.approx(found.probability))
    else:
        sides = [model.tokenizer.encode(text) for text in TEXT[:2]]
        pair = ours._prompt(*sides, ("en", "de"), tagged=False)
        assert pipeline.tokenizer(*TEXT[:2]).input_ids == pair.ids
        assert len(pipeline("The old <mask>.", top_k=3)) == 3

    tokens = torch.tensor([framed(ours, "The dog.")])
    states = ours.transformer(tokens, prefix=ours.layout.prefix(tokens)).detach()
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=3
    )
    torch.testing.assert_close(classifier.base_model(tokens).last_hidden_state, states)
    assert classifier(tokens).logits.shape == (1, 3)
    vectors = SentenceTransformer(folder, device="cpu").encode(["The dog.", " ".join(TEXT[:2])])
    torch.testing.assert_close(torch.from_numpy(vectors[0]), states[0].mean(0))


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
        {"architecture": "xlm", "hidden_dim": 64, "task": "causal", "lang_embed": True},
        {"architecture": "xlm", "hidden_dim": 64, "tied_embed": False},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_other_vocabularies_and_architectures_export(train, flags):
    text = write("text.txt", "\n".join(TEXT + ODD[:2]))
    model = train(**{"task": "masked", "train": [text], "max_update": 3} | flags)
    (task,), (theirs, tokenizer) = model.tasks.values(), open_folder(model.export("out"))
    rows = [framed(task, text) for text in TEXTS]
    assert tokenizer(TEXTS).input_ids == rows
    assert_same_logits(task, theirs, rows)


def test_exported_merges_split_any_text_as_sentencepiece_does(models):
    ours, (_, theirs) = models["causal"].tokenizer, open_folder(models["causal"].export("out"))
    rng, parts = random.Random(0), [*ours.decode(range(262, 400)).split(), *"  eenn.\t\né漢"]
    texts = ["".join(rng.choices(parts, k=12)).strip() for _ in range(500)]
    assert theirs(texts, add_special_tokens=False).input_ids == list(map(ours.encode, texts))


@pytest.mark.parametrize("symbols", [[], ["<br>"]])
def test_a_foreign_sentencepiece_model_exports_or_is_refused(train, symbols):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_prefix="theirs",
        model_type="bpe",
        vocab_size=200,
        user_defined_symbols=symbols,
        minloglevel=2,
    )
    model, texts = train(tokenizer="theirs.model", max_update=1), [*TEXTS, "  Ｔhe   ﬁsh  "]
    if symbols:
        with pytest.raises(xlm.CheckpointError, match="user-defined"):
            model.export("out")
    else:
        found = open_folder(model.export("out"))[1](texts, add_special_tokens=False).input_ids
        assert found == list(map(model.tokenizer.encode, texts))


def test_the_card_and_the_command_say_what_it_is_and_cannot_do(models, cli):
    _, _, said = cli("export", models["translation"].path, "out")
    card = Path("out/README.md").read_text("utf-8")
    assert "does not translate" in said and "does not translate" in card
    assert 'language: ["en", "de"]' in card and "90% of batches translate" in card
    loss = torch.load(models["translation"].path)["best_loss"]
    assert f"| `valid/loss` | {loss:.3f} |" in card and "valid/tlm/en-de/loss" in card
    assert "auto_map" not in json.loads(Path("out/config.json").read_bytes())


def test_a_model_that_could_be_two_things_must_be_told_which(train, models, cli):
    train(task="causal+masked", max_update=2)
    status, _, said = cli("export", "checkpoints", "out")
    assert status == 2 and "--as causal or --as masked" in said
    assert "does not fill masks" in cli("export", "checkpoints", "out", "--as", "causal")[2]
    assert (
        "so it exports --as masked"
        in cli("export", models["masked"].path, "x", "--as", "causal")[2]
    )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"lang_embed": True}, "language embeddings"),
        ({"architecture": "gpt2", "task": "masked"}, "no masked class for gpt2"),
        ({"architecture": "xlm"}, "four times --embed-dim"),
    ],
)
def test_what_would_not_be_exact_is_refused(train, flags, reason):
    with pytest.raises(xlm.CheckpointError, match=reason):
        train(max_update=1, **flags).export("out")
    assert not Path("out").exists()


def test_an_export_replaces_nothing_unasked_or_when_it_fails(models, monkeypatch):
    models["causal"].export("out")
    write("out/notes.txt", "mine")
    before = snapshot("out")
    with pytest.raises(xlm.StorageError, match="--overwrite"):
        models["masked"].export("out")
    with pytest.raises(xlm.StorageError, match="is a file"):
        models["masked"].export("out/notes.txt")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(xlm.StorageError, match="Free some space"):
        patch.setattr("safetensors.torch.save", full)
        models["masked"].export("out", overwrite=True)
    assert snapshot("out") == before
    models["masked"].export("out", overwrite=True)
    assert Path("out/notes.txt").exists() and not Path("out/generation_config.json").exists()
    assert list(xlm.load("out").tasks) == ["masked"]


def test_turkish_capitals_get_the_same_ids_from_every_file(train):
    import dill

    model = train(train=write("a.txt", "iyi bir ışık ırmak\n"), tokenizer="word", max_update=1)
    ids = model.tokenizer.encode(text := "İyi bir Işık IRMAK")
    assert model.tokenizer.unk_id not in ids
    assert open_folder(model.export("out"))[1](text, add_special_tokens=False).input_ids == ids
    field = dill.loads(Path("checkpoints/text.field").read_bytes())
    assert [field.vocab.stoi[word] for word in field.preprocess(text)] == ids
    assert load_vocabulary("checkpoints/text.field")[0].fingerprint == model.tokenizer.fingerprint

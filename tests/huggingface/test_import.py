import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import xlm
from tests.huggingface.published import (
    CAUSAL,
    MODELS,
    TEXT,
    assert_same_logits,
    edit_json,
    open_folder,
    save,
)
from tests.support import as_flags, metrics_of, same_weights, snapshot, state_of, write
from xlm.config import GenerateOptions
from xlm.nn.kv_cache import KVCache

BRIEF = {"max_update": 4, "batch_tokens": 128, "bptt_len": 32, "device": "cpu", "threads": 1}


def only_task(model):
    (task,) = model.tasks.values()
    return task


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_logits_are_theirs_and_stay_so_on_the_way_back(published, name):
    ours, (theirs, tokenizer) = xlm.load(published(name)), open_folder(published(name))
    texts, task = [*TEXT[:6], "Жук, 漢字 and 🙂"], only_task(ours)
    rows = tokenizer(texts).input_ids
    frame = task.layout.frame
    assert [[*frame.opening, *ours.tokenizer.encode(t), *frame.closing] for t in texts] == rows
    assert_same_logits(task, theirs, rows)

    again, its_tokenizer = open_folder(ours.export("back"))
    assert type(again) is type(theirs)
    assert its_tokenizer(texts).input_ids == rows
    weights = [model.state_dict() for model in (again, theirs)]
    for each in weights:
        each.pop("cls.predictions.bias", None)  # the decoder's bias again, or unused if untied
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert_same_logits(task, again, rows)


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("beam", [1, 3])
def test_continuations_are_theirs(published, name, beam):
    ours, (theirs, tokenizer) = xlm.load(published(name)), open_folder(published(name))
    prompts = ["The old woman", "Der Hund schläft nicht, und"]
    controls = {*ours.tokenizer.controls.values()} - {ours.tokenizer.eos_id}
    banned = [i for i in controls if i < theirs.config.vocab_size]
    found = ours.generate(prompts, beam=beam, max_new_tokens=10)
    for prompt, text in zip(prompts, found, strict=True):
        (expected,) = theirs.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=10,
            num_beams=beam,
            suppress_tokens=banned or None,
        )
        assert text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta"])
def test_masks_are_filled_as_they_fill_them(published, name):
    ours, (theirs, tokenizer) = xlm.load(published(name)), open_folder(published(name))
    before, after = tokenizer(["The old", " sleeps."], add_special_tokens=False).input_ids
    opening, closing = tokenizer("").input_ids
    ids = torch.tensor([[opening, *before, ours.tokenizer.mask_id, *after, closing]])
    probabilities = theirs(ids).logits[0, len(before) + 1].softmax(-1).detach()
    probabilities[list(ours.tokenizer.controls.values())] = 0
    filled = ours.fill("The old <mask> sleeps.", candidates=20)
    assert [each.probability for each in filled.candidates[0]] == pytest.approx(
        probabilities.topk(20).values.tolist(), rel=1e-3
    )
    assert not any("##" in each.token or "Ġ" in each.token for each in filled.candidates[0])


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "roberta", "xlm-roberta"])
def test_text_that_looks_like_their_control_tokens_stays_text(published, name):
    tokenizer = xlm.load(published(name)).tokenizer
    controls = {*tokenizer.controls.values()} - {tokenizer.unk_id}
    assert controls.isdisjoint(tokenizer.encode(" ".join(tokenizer.tokens[i] for i in controls)))
    assert tokenizer.pad_id not in (tokenizer.eos_id, tokenizer.bos_id, tokenizer.unk_id)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_document_is_encoded_without_added_spaces(published, name):
    tokenizer, parts = xlm.load(published(name)).tokenizer, ["The dog\n\n", "sleeps,", "  here\n"]
    ids = [i for n, part in enumerate(parts) for i in tokenizer.encode(part, continued=n > 0)]
    assert tokenizer.decode(ids) == "".join(parts)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_training_sees_texts_and_pairs_framed_as_they_frame_them(published, name, corpus):
    model = xlm.train(init=published(name), task="masked+translation", train=corpus, **BRIEF)
    _, tokenizer = open_folder(published(name))
    sides = [torch.tensor([model.tokenizer.encode(text)]) for text in TEXT[:2]]
    pair = model.tasks["translation"].layout.tlm_rows(*sides, ("en", "de"))
    expected = tokenizer(*TEXT[:2], return_token_type_ids=True)
    assert pair.tokens[0].tolist() == expected.input_ids
    if name == "bert":
        assert pair.segments[0].tolist() == expected.token_type_ids
    (batch,) = model.tasks["masked"].batches(sides[:1], ["en"], None)
    unmasked = torch.where(batch.targets < 0, batch.tokens, batch.targets)
    assert unmasked[0].tolist() == tokenizer(TEXT[0]).input_ids


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "qwen2", "qwen3", "bert", "xlm-roberta", "modernbert"]
)
def test_every_task_trains_resumes_and_needs_the_original_no_more(published, name, corpus):
    shutil.copytree(published(name), "original")
    flags = BRIEF | {"init": "original", "task": "causal+masked+translation", "train": corpus}
    flags |= {"lines": "sentences", "max_update": 8, "valid_updates": 8, "batch_tokens": 512}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=3)
    shutil.rmtree("original")
    model = xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")
    assert model.generate("The dog", max_new_tokens=3).startswith("The dog")
    assert "<mask>" not in model.fill("The <mask>.<TAB>Der Hund.").text
    assert model.score("The dog.\tDer Hund.").tokens == len(model.tokenizer.encode("Der Hund.")) + 1
    sources = [TEXT[0], "A dog."]
    assert model.translate(sources, to="de") == [model.translate(s, to="de") for s in sources]


def test_fine_tuning_has_defaults_of_its_own_and_lowers_the_loss(published, cli):
    text = write("play.txt", "\n".join(TEXT))
    flags = {"init": published("gpt2"), "train": text, **BRIEF}
    status, _, log = cli("train", *as_flags(**flags))
    saved = state_of("checkpoints")["args"]
    assert status == 0 and "far from" not in log
    assert [saved[n] for n in ("optimizer", "lr", "lines")] == ["adamw", 5e-5, "document"]
    xlm.train(**flags | {"max_update": 40, "valid_updates": 4, "lr": 0.01})
    losses = [row["valid/loss"] for row in metrics_of("checkpoints") if "valid/loss" in row]
    assert losses[-1] < losses[0] - 0.5
    xlm.train(init="checkpoints", train=text, savedir="further", **BRIEF)
    assert state_of("further")["args"]["lr"] == 5e-5


def test_learned_positions_end_and_the_user_is_told(published, corpus):
    model = xlm.load(published("gpt2"))
    with pytest.warns(xlm.XLMWarning, match="300 positions"):
        model.generate("The dog", min_new_tokens=400, max_new_tokens=400, temperature=0)
    with pytest.warns(xlm.XLMWarning, match="its last 296 tokens"):
        model.generate(" ".join(TEXT), max_new_tokens=5)
    assert "<mask>" not in xlm.load(published("bert")).fill(" ".join([*TEXT[:90], "<mask>"])).text
    with pytest.raises(xlm.OptionError, match="Lower --bptt-len by 3"):
        xlm.train(init=published("bert"), task="masked", train=corpus, bptt_len=301)


def test_older_and_larger_layouts_load(published):
    expected = xlm.load(published("bert")).score(TEXT[0])
    weights = load_file(Path(published("bert"), "model.safetensors"))
    for folder in ("pickled", "sharded"):
        shutil.copytree(published("bert"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    old_names = {n.replace("Norm.weight", "Norm.gamma"): weight for n, weight in weights.items()}
    torch.save(old_names, "pickled/pytorch_model.bin")
    open_folder(published("bert"))[0].save_pretrained("sharded", max_shard_size="10KB")
    assert len(list(Path("sharded").glob("*.safetensors"))) > 1
    assert xlm.load("pickled").score(TEXT[0]) == xlm.load("sharded").score(TEXT[0]) == expected


def test_an_encoder_without_its_head_gets_a_new_one(published, caplog):
    shutil.copytree(published("bert"), "bare")
    encoder = transformers.AutoModel.from_pretrained("bare")
    encoder.save_pretrained("bare")
    transformer, tokens = only_task(xlm.load("bare")).transformer, torch.tensor([[3, 20, 30, 4]])
    assert "without its language-model head" in caplog.text
    ours = transformer(tokens, prefix=torch.tensor([4]))
    torch.testing.assert_close(ours, encoder(tokens).last_hidden_state)


def test_local_layers_decode_with_a_cache_as_they_read_without(published):
    transformer = only_task(xlm.load(published("modernbert"))).transformer
    tokens, lengths = torch.arange(20, 60).view(2, 20), torch.tensor([9, 6])
    expected, cache = transformer(tokens, prefix=lengths), KVCache(lengths, 8)
    transformer(tokens[:, :9], prefix=lengths, cache=cache)
    for step in range(8):
        at = (lengths + step)[:, None]
        found = transformer(tokens.gather(1, at), positions=at, cache=cache)
        torch.testing.assert_close(found[:, 0], expected[[0, 1], at[:, 0]])


def test_modernberts_older_config_reads_alike(published):
    shutil.copytree(published("modernbert"), "old")
    older = {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
    edit_json("old/config.json", **older, global_rope_theta=50.0, local_rope_theta=5.0)
    ours, rows = xlm.load("old"), [list(range(20, 50)), [0, 30, 2]]
    for folder in ("old", ours.export("back")):
        assert_same_logits(only_task(ours), open_folder(folder)[0], rows)


@pytest.mark.parametrize("lower", [False, True])
def test_a_bert_with_only_its_word_pieces_tokenizes_as_they_do(published, lower):
    shutil.copytree(published("bert"), "old", ignore=shutil.ignore_patterns("tokenizer*"))
    write("old/vocab.txt", "\n".join(xlm.load(published("bert")).tokenizer.tokens) + "\n")
    write("old/tokenizer_config.json", json.dumps({} if lower else {"do_lower_case": False}))
    ours, theirs = xlm.load("old").tokenizer, open_folder("old")[1]
    texts = [*TEXT[:6], "Ärger, 漢字!"]
    assert [ours.encode(t) for t in texts] == theirs(texts, add_special_tokens=False).input_ids
    edit_json("old/tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(xlm.CheckpointError, match=r"no tokenizer\.json"):
        xlm.load("old")


@pytest.mark.parametrize("name", ["distilbert", "modernbert"])
def test_their_classifiers_come_and_go(name):
    pooling = {"classifier_pooling": "mean"} if name == "modernbert" else {}
    ours = xlm.load(save(name, "model", "ForSequenceClassification", num_labels=3, **pooling))
    for theirs, tokenizer in map(open_folder, ("model", ours.export("back"))):
        ids = torch.tensor([tokenizer(TEXT[0]).input_ids])
        found = ours.classify(TEXT[0]).probabilities
        expected = theirs(ids).logits.softmax(1)[0].tolist()
        assert [found[f"LABEL_{i}"] for i in range(3)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture", ["distilbert", "modernbert"])
def test_a_new_model_of_their_architecture_exports(train, architecture):
    ours = train(task="masked", architecture=architecture, layers=2)
    theirs, tokenizer = open_folder(ours.export("out"))
    assert_same_logits(only_task(ours), theirs, tokenizer([" ".join(TEXT[:6]), "A"]).input_ids)


def _without(name):
    weights = load_file("model/model.safetensors")
    save_file(
        {n: w.clone() for n, w in weights.items() if name not in n}, "model/model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_json("model/config.json", model_type="t5"), "its model_type is t5.*gpt2, "),
        (lambda: edit_json("model/config.json", hidden_act="relu"), 'hidden_act = "relu"'),
        (lambda: edit_json("model/config.json", rope_parameters={"rope_theta": 0}), "theta is 0"),
        (lambda: edit_json("model/config.json", is_causal=False), "is_causal = false"),
        (lambda: edit_json("model/config.json", head_dim=8), "not of the size"),
        (lambda: edit_json("model/config.json", model_type="m2m_100"), "NLLB.*--synthetic"),
        (lambda: edit_json("model/config.json", rope_parameters={"rope_type": "yarn"}), "by yarn"),
        (lambda: edit_json("model/config.json", quantization_config={"bits": 4}), "quantised"),
        (lambda: edit_json("model/config.json", hidden_size=None), "it lacks 'hidden_size'"),
        (lambda: edit_json("model/config.json", intermediate_size=32), "not of the size"),
        (lambda: edit_json("model/config.json", vocab_size=20), "embeddings for 20"),
        (lambda: write("model/config.json", "{"), "cannot use config.json"),
        (lambda: write("model/tokenizer.json", "{}"), "cannot use tokenizer.json"),
        (lambda: write("model/model.safetensors", "version https://git-lfs"), "Git LFS"),
        (lambda: Path("model/tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda: Path("model/model.safetensors").unlink(), "has no model.safetensors"),
        (lambda: _without("lm_head"), "lm_head.weight is missing"),
    ],
)
def test_what_cannot_be_imported_is_named(published, damage, message):
    shutil.copytree(published("llama"), "model")
    damage()
    with pytest.raises(xlm.CheckpointError, match=message):
        xlm.load("model")


@pytest.mark.parametrize("package", ["tokenizers", "safetensors.torch", "huggingface_hub"])
def test_a_missing_extra_is_named(published, package, monkeypatch, cli):
    name = "some/model" if package == "huggingface_hub" else published("gpt2")
    monkeypatch.setitem(sys.modules, package, None)
    status, _, error = cli("generate", "--checkpoint", name, "--prompt", "The")
    assert status == 2 and "pip install '.[hub]'" in error


def test_an_imported_model_keeps_its_task_and_its_folder(published, corpus):
    shutil.copytree(published("bert"), "bert")
    before = snapshot("bert")
    assert list(xlm.train(init="bert", train=corpus, **BRIEF).tasks) == ["masked"]
    with pytest.raises(xlm.StorageError, match="holds a Hugging Face model"):
        xlm.train(init="bert", train=corpus, savedir="bert", overwrite=True, **BRIEF)
    with pytest.raises(xlm.StorageError, match="would replace the checkpoint"):
        xlm.load("bert").export("bert", overwrite=True)
    assert snapshot("bert") == before


def test_a_causal_model_that_learns_pairs_exports_their_frame_and_its_mask(published, corpus):
    flags = BRIEF | {"task": "translation", "translate_share": 0, "freeze": "embeddings"}
    model = xlm.train(init=published("llama3"), train=corpus, lines="sentences", **flags)
    task, (_, tokenizer) = only_task(model), open_folder(model.export("out"))
    pair = ("The <mask> sleeps.", "Der Hund.")
    assert tokenizer(*pair).input_ids == task._pair_prompt(pair, GenerateOptions()).ids
    table = task.transformer.embedding.weight
    assert not torch.equal(table[model.tokenizer.mask_id], table[model.tokenizer.pad_id])


def test_a_round_trip_keeps_the_padding_and_the_stops(published):
    shutil.copytree(published("gpt2"), "model")
    edit_json("model/generation_config.json", eos_token_id=[0, 7])
    theirs, tokenizer = open_folder(xlm.load("model").export("out"))
    assert (tokenizer.pad_token_id, theirs.generation_config.eos_token_id) == (0, [0, 7])


def test_a_head_of_its_own_counts_though_the_config_says_tied(published):
    shutil.copytree(published("llama"), "model")
    edit_json("model/config.json", tie_word_embeddings=True)
    assert_same_logits(only_task(xlm.load("model")), open_folder("model")[0], [[1, 300, 310]])


def test_a_window_longer_than_mistrals_is_refused(published, corpus):
    shutil.copytree(published("llama"), "model")
    edit_json("model/config.json", model_type="mistral", sliding_window=24)
    with pytest.raises(xlm.OptionError, match=r"window of 24 tokens.*Lower --bptt-len by 9"):
        xlm.train(init="model", train=corpus, **BRIEF)

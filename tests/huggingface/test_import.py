"""An imported model computes what it does in transformers, and trains as any other."""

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
    framed_ids,
    only_task,
    open_folder,
    save,
    tlm_ids,
)
from tests.support import as_flags, metrics_of, same_weights, snapshot, state_of, write
from xlm.nn.kv_cache import KVCache
from xlm.tasks.batch import NO_TARGET

BRIEF = {"max_update": 4, "batch_tokens": 128, "bptt_len": 32, "device": "cpu", "threads": 1}


# The same computation


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_logits_are_those_of_transformers_also_after_an_export(published, name):
    model = xlm.load(published(name))
    hf_model, hf_tokenizer = open_folder(published(name))
    texts = [*TEXT[:6], "Жук, 漢字 and 🙂"]
    rows = hf_tokenizer(texts).input_ids
    assert [framed_ids(model, text) for text in texts] == rows
    assert_same_logits(only_task(model), hf_model, rows)

    exported, exported_tokenizer = open_folder(model.export("back"))
    assert type(exported) is type(hf_model)
    assert exported_tokenizer(texts).input_ids == rows
    assert_same_logits(only_task(model), exported, rows)

    exported_weights = exported.state_dict()
    original_weights = hf_model.state_dict()
    for weights in (exported_weights, original_weights):
        weights.pop("cls.predictions.bias", None)  # the decoder's bias again, or unused if untied
    torch.testing.assert_close(exported_weights, original_weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("beam", [1, 3])
def test_continuations_are_those_of_transformers(published, name, beam):
    model = xlm.load(published(name))
    hf_model, hf_tokenizer = open_folder(published(name))
    controls = set(model.tokenizer.controls.values()) - {model.tokenizer.eos_id}
    banned = [i for i in controls if i < hf_model.config.vocab_size]

    prompts = ["The old woman", "Der Hund schläft nicht, und"]
    texts = model.generate(prompts, beam=beam, max_new_tokens=10)
    for prompt, text in zip(prompts, texts, strict=True):
        (expected,) = hf_model.generate(
            **hf_tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=10,
            num_beams=beam,
            suppress_tokens=banned or None,
        )
        assert text == hf_tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta"])
def test_masks_are_filled_as_in_transformers(published, name):
    model = xlm.load(published(name))
    hf_model, hf_tokenizer = open_folder(published(name))
    before, after = hf_tokenizer(["The old", " sleeps."], add_special_tokens=False).input_ids
    opening, closing = hf_tokenizer("").input_ids
    ids = torch.tensor([[opening, *before, model.tokenizer.mask_id, *after, closing]])
    probabilities = hf_model(ids).logits[0, len(before) + 1].softmax(-1).detach()
    probabilities[list(model.tokenizer.controls.values())] = 0
    expected = probabilities.topk(20).values.tolist()

    (candidates,) = model.fill("The old <mask> sleeps.", candidates=20).candidates
    assert [candidate.probability for candidate in candidates] == pytest.approx(expected, rel=1e-3)
    for candidate in candidates:
        assert "##" not in candidate.token
        assert "Ġ" not in candidate.token


@pytest.mark.parametrize("name", ["distilbert", "modernbert"])
def test_a_classifier_gives_the_same_probabilities_also_after_an_export(name):
    pooling = {"classifier_pooling": "mean"} if name == "modernbert" else {}
    model = xlm.load(save(name, "model", "ForSequenceClassification", num_labels=3, **pooling))
    by_label = model.classify(TEXT[0]).probabilities
    probabilities = [by_label[f"LABEL_{i}"] for i in range(3)]

    for folder in ("model", model.export("back")):
        hf_model, hf_tokenizer = open_folder(folder)
        ids = torch.tensor([hf_tokenizer(TEXT[0]).input_ids])
        expected = hf_model(ids).logits.softmax(1)[0].tolist()
        assert probabilities == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"num_labels": 1}),
        ("bert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("modernbert", {"num_labels": 3, "classifier_pooling": "cls"}),
    ],
    ids=["regression", "several labels", "other pooling"],
)
def test_a_head_that_xlm_would_compute_differently_is_left_out(name, settings, caplog):
    model = xlm.load(save(name, "model", "ForSequenceClassification", **settings))
    assert list(model.tasks) == ["masked"]
    assert "is left out" in caplog.text


def test_local_layers_decode_with_a_cache_as_they_read_without(published):
    transformer = only_task(xlm.load(published("modernbert"))).transformer
    tokens = torch.arange(20, 60).view(2, 20)
    lengths = torch.tensor([9, 6])
    expected = transformer(tokens, prefix=lengths)

    cache = KVCache(lengths, 8)
    transformer(tokens[:, :9], prefix=lengths, cache=cache)
    for step in range(8):
        positions = (lengths + step)[:, None]  # [rows, 1]
        states = transformer(tokens.gather(1, positions), positions=positions, cache=cache)
        torch.testing.assert_close(states[:, 0], expected[[0, 1], positions[:, 0]])


def test_learned_positions_end_and_the_user_is_told(published, corpus):
    gpt2 = xlm.load(published("gpt2"))
    with pytest.warns(xlm.XLMWarning, match="300 positions"):
        gpt2.generate("The dog", min_new_tokens=400, max_new_tokens=400, temperature=0)
    with pytest.warns(xlm.XLMWarning, match="its last 296 tokens"):
        gpt2.generate(" ".join(TEXT), max_new_tokens=5)

    long_text = " ".join([*TEXT[:90], "<mask>"])
    assert "<mask>" not in xlm.load(published("bert")).fill(long_text).text
    with pytest.raises(xlm.OptionError, match="Lower --bptt-len by 3"):
        xlm.train(init=published("bert"), task="masked", train=corpus, bptt_len=301)


# The tokenizer


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "roberta", "xlm-roberta"])
def test_text_that_looks_like_a_special_token_stays_text(published, name):
    tokenizer = xlm.load(published(name)).tokenizer
    controls = set(tokenizer.controls.values()) - {tokenizer.unk_id}
    text = " ".join(tokenizer.tokens[i] for i in controls)
    assert controls.isdisjoint(tokenizer.encode(text))
    assert tokenizer.pad_id not in (tokenizer.eos_id, tokenizer.bos_id, tokenizer.unk_id)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_document_is_encoded_without_added_spaces(published, name):
    tokenizer = xlm.load(published(name)).tokenizer
    ids = tokenizer.encode("The dog\n\n")
    ids += tokenizer.encode("sleeps,", continued=True)
    ids += tokenizer.encode("  here\n", continued=True)
    assert tokenizer.decode(ids) == "The dog\n\nsleeps,  here\n"


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}], ids=["lower", "cased"])
def test_a_bert_with_only_a_vocab_txt_tokenizes_as_in_transformers(published, settings):
    shutil.copytree(published("bert"), "old", ignore=shutil.ignore_patterns("tokenizer*"))
    write("old/vocab.txt", "\n".join(xlm.load(published("bert")).tokenizer.tokens) + "\n")
    write("old/tokenizer_config.json", json.dumps(settings))
    tokenizer = xlm.load("old").tokenizer
    _, hf_tokenizer = open_folder("old")
    texts = [*TEXT[:6], "Ärger, 漢字!"]
    expected = hf_tokenizer(texts, add_special_tokens=False).input_ids
    assert [tokenizer.encode(text) for text in texts] == expected

    edit_json("old/tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(xlm.CheckpointError, match=r"no tokenizer\.json"):
        xlm.load("old")


def test_a_round_trip_keeps_the_padding_the_stops_and_the_chat_template(published):
    shutil.copytree(published("gpt2"), "model")
    edit_json("model/generation_config.json", eos_token_id=[0, 7])
    write("model/chat_template.jinja", "{{ messages }}")
    exported, tokenizer = open_folder(xlm.load("model").export("out"))
    assert tokenizer.pad_token_id == 0
    assert exported.generation_config.eos_token_id == [0, 7]
    assert tokenizer.chat_template == "{{ messages }}"


# Other ways to store a model


def test_a_pickle_with_tensorflows_names_loads(published):
    shutil.copytree(published("bert"), "old", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(Path(published("bert"), "model.safetensors"))
    renamed = {name.replace("Norm.weight", "Norm.gamma"): weights[name] for name in weights}
    torch.save(renamed, "old/pytorch_model.bin")
    assert xlm.load("old").score(TEXT[0]) == xlm.load(published("bert")).score(TEXT[0])


def test_an_encoder_without_its_head_gets_a_new_one(published, caplog):
    caplog.set_level("INFO", "xlm")
    shutil.copytree(published("bert"), "bare")
    encoder = transformers.AutoModel.from_pretrained("bare")
    encoder.save_pretrained("bare")
    transformer = only_task(xlm.load("bare")).transformer
    assert "without its language-model head" in caplog.text

    tokens = torch.tensor([[3, 20, 30, 4]])
    states = transformer(tokens, prefix=torch.tensor([4]))
    torch.testing.assert_close(states, encoder(tokens).last_hidden_state)


def test_an_encoder_without_its_head_embeds_but_predicts_nothing(published, cli):
    shutil.copytree(published("bert"), "bare")
    transformers.AutoModel.from_pretrained("bare").save_pretrained("bare")
    model = xlm.load("bare")
    assert model.embed(TEXT[0]).any()
    for use in (model.fill, model.generate, model.score, model.export):
        with pytest.raises(xlm.CheckpointError, match="would be random"):
            use("a <mask>")
    Path("a.txt").write_text("a dog\n")
    assert cli("score", "bare", "--input", "a.txt")[0] == 2


def test_an_untied_head_counts_though_the_config_says_tied(published):
    shutil.copytree(published("llama"), "model")
    edit_json("model/config.json", tie_word_embeddings=True)
    hf_model, _ = open_folder("model")
    assert_same_logits(only_task(xlm.load("model")), hf_model, [[1, 300, 310]])


def test_modernberts_older_config_reads_alike(published):
    shutil.copytree(published("modernbert"), "old")
    edit_json(
        "old/config.json",
        layer_types=None,
        rope_parameters=None,
        global_attn_every_n_layers=2,
        global_rope_theta=50.0,
        local_rope_theta=5.0,
    )
    model = xlm.load("old")
    for folder in ("old", model.export("back")):
        hf_model, _ = open_folder(folder)
        assert_same_logits(only_task(model), hf_model, [list(range(20, 50)), [0, 30, 2]])


# Training


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_training_frames_texts_and_pairs_as_transformers_does(published, name, corpus):
    model = xlm.train(init=published(name), task="masked+translation", train=corpus, **BRIEF)
    _, hf_tokenizer = open_folder(published(name))
    english = torch.tensor([model.tokenizer.encode(TEXT[0])])
    german = torch.tensor([model.tokenizer.encode(TEXT[1])])

    pair = model.tasks["translation"].layout.tlm_rows(english, german, ("en", "de"))
    expected = hf_tokenizer(TEXT[0], TEXT[1], return_token_type_ids=True)
    assert pair.tokens[0].tolist() == expected.input_ids
    if name == "bert":
        assert pair.segments[0].tolist() == expected.token_type_ids

    (batch,) = model.tasks["masked"].batches([english], ["en"], None)
    unmasked = torch.where(batch.targets == NO_TARGET, batch.tokens, batch.targets)
    assert unmasked[0].tolist() == hf_tokenizer(TEXT[0]).input_ids


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "llama",
        "bert",
        pytest.param("qwen2", marks=pytest.mark.slow),
        pytest.param("qwen3", marks=pytest.mark.slow),
        pytest.param("xlm-roberta", marks=pytest.mark.slow),
        pytest.param("modernbert", marks=pytest.mark.slow),
    ],
)
def test_every_task_trains_resumes_and_needs_the_original_no_more(published, name, corpus):
    shutil.copytree(published(name), "original")
    flags = BRIEF | {
        "init": "original",
        "task": "causal+masked+translation",
        "train": corpus,
        "lines": "sentences",
        "max_update": 8,
        "valid_updates": 8,
        "batch_tokens": 512,
    }
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=3)
    shutil.rmtree("original")
    model = xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")

    assert model.generate("The dog", max_new_tokens=3).startswith("The dog")
    assert "<mask>" not in model.fill("The <mask>.<TAB>Der Hund.").text
    assert model.score("The dog.\tDer Hund.").tokens == len(model.tokenizer.encode("Der Hund.")) + 1
    sources = [TEXT[0], "A dog."]
    one_by_one = [model.translate(source, to="de") for source in sources]
    assert model.translate(sources, to="de") == one_by_one


def test_fine_tuning_has_defaults_of_its_own_and_lowers_the_loss(published, cli):
    text = write("play.txt", "\n".join(TEXT))
    flags = BRIEF | {"init": published("gpt2"), "train": text}
    status, _, log = cli("train", *as_flags(**flags))
    assert status == 0
    assert "far from" not in log
    options = state_of("checkpoints")["args"]
    assert (options["optimizer"], options["lr"], options["lines"]) == ("adamw", 5e-5, "document")

    xlm.train(**flags | {"max_update": 40, "valid_updates": 4, "lr": 0.01})
    losses = [row["valid/loss"] for row in metrics_of("checkpoints") if "valid/loss" in row]
    assert losses[-1] < losses[0] - 0.5

    xlm.train(init="checkpoints", train=text, savedir="further", **BRIEF)
    assert state_of("further")["args"]["lr"] == 5e-5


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
    _, hf_tokenizer = open_folder(model.export("out"))
    pair = ("The <mask> sleeps.", "Der Hund.")
    assert hf_tokenizer(*pair).input_ids == tlm_ids(model, *pair)

    # The two new tokens start alike, and only the mask is learnt.
    embeddings = only_task(model).transformer.embedding.weight
    assert not torch.equal(embeddings[model.tokenizer.mask_id], embeddings[model.tokenizer.pad_id])


def test_a_window_longer_than_mistrals_is_refused(published, corpus):
    shutil.copytree(published("llama"), "model")
    edit_json("model/config.json", model_type="mistral", sliding_window=24)
    with pytest.raises(xlm.OptionError, match=r"window of 24 tokens.*Lower --bptt-len by 9"):
        xlm.train(init="model", train=corpus, **BRIEF)


# What cannot be imported


@pytest.fixture
def llama(published):
    """A copy that a test may damage."""
    return shutil.copytree(published("llama"), Path("model"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "its model_type is t5.*gpt2, "),
        ({"model_type": "m2m_100"}, "NLLB.*--synthetic"),
        ({"hidden_act": "relu"}, 'hidden_act = "relu"'),
        ({"is_causal": False}, "is_causal = false"),
        ({"rope_parameters": {"rope_theta": 0}}, "theta is 0"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "by yarn"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": None}, "it lacks 'hidden_size'"),
        ({"head_dim": 8}, "not of the size"),
        ({"intermediate_size": 32}, "not of the size"),
        ({"vocab_size": 20}, "embeddings for 20"),
    ],
)
def test_a_setting_that_xlm_cannot_follow_is_named(llama, changes, message):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(xlm.CheckpointError, match=message):
        xlm.load(llama)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "{", "cannot use config.json"),
        ("config.json", "[]", "not a JSON object"),
        ("tokenizer.json", "{}", "cannot use tokenizer.json"),
        ("model.safetensors", "version https://git-lfs", "Git LFS"),
    ],
)
def test_a_damaged_file_is_named(llama, file, content, message):
    write(llama / file, content)
    with pytest.raises(xlm.CheckpointError, match=message):
        xlm.load(llama)


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(llama, file):
    (llama / file).unlink()
    with pytest.raises(xlm.CheckpointError, match=f"has no {file}"):
        xlm.load(llama)


def test_a_missing_weight_is_named(llama, published):
    weights = load_file(Path(published("llama"), "model.safetensors"))
    del weights["lm_head.weight"]
    save_file(weights, llama / "model.safetensors")
    with pytest.raises(xlm.CheckpointError, match=r"lm_head\.weight is missing"):
        xlm.load(llama)


@pytest.mark.parametrize("package", ["tokenizers", "safetensors.torch", "huggingface_hub"])
def test_a_missing_extra_is_named(published, package, monkeypatch, cli):
    name = "some/model" if package == "huggingface_hub" else published("gpt2")
    monkeypatch.setitem(sys.modules, package, None)
    status, _, error = cli("generate", "--checkpoint", name, "--prompt", "The")
    assert status == 2
    assert "pip install '.[hub]'" in error

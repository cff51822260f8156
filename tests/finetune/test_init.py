from collections import Counter
from pathlib import Path

import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, assert_same_logits, open_folder
from tests.support import same_weights, slow, state_of, write
from xlm.finetune.merges import learn_merges
from xlm.sample import sample_pairs

CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопярстувшжыз")
NEW = [french.lower().translate(CYRILLIC) for _, french in sample_pairs(("en", "fr"), 150, seed=3)]
STILL = {"max_update": 1, "lr": 1e-12, "bptt_len": 32, "batch_tokens": 64, "device": "cpu"}
EMBEDDING = "transformer.embedding.weight"
ORIGINS = ["bpe", "gpt2", "bert", *slow("unigram", "llama", "xlm-roberta")]


@pytest.fixture
def origin(request, train, published):
    if request.param in ("bpe", "unigram", "word", "char"):
        train(task="translation", tokenizer=request.param, max_update=2, savedir="origin")
        return "origin"
    return published(request.param)


def table_of(model):
    return next(iter(model.tasks.values())).transformer.embedding.weight.detach()


def reshaped(origin, lines, **flags):
    text = write("text.txt", "\n".join(lines))
    task = "causal" if "causal" in xlm.load(origin).tasks else "masked"
    data = {"train": text, "valid": text, "lines": "sentences"}
    return xlm.train(init=origin, task=task, **data, **STILL, **flags)


def assert_exports_exactly(model, texts):
    theirs, tokenizer = open_folder(model.export("out"))
    assert tokenizer(texts, add_special_tokens=False).input_ids == [
        *map(model.tokenizer.encode, texts)
    ]
    (task,) = model.tasks.values()
    assert_same_logits(task, theirs, tokenizer(texts).input_ids)
    assert tokenizer(texts[0]).input_ids[: len(task.layout.opening())] == task.layout.opening()


@pytest.mark.parametrize("origin", [*ORIGINS, "word", "char"], indirect=True)
def test_extending_keeps_the_old_ids_and_starts_new_pieces_from_their_spelling(origin):
    old, new = xlm.load(origin), reshaped(origin, NEW, extend_vocab=120)
    size, kind = len(old.tokenizer), old.tokenizer.splitter.kind
    assert new.tokenizer.tokens[:size] == old.tokenizer.tokens
    assert new.tokenizer.controls == old.tokenizer.controls
    assert len(new.tokenizer) == size + 120 or (kind == "char" and len(new.tokenizer) > size + 20)
    torch.testing.assert_close(table_of(new)[:size], table_of(old))
    plain = [text for text in TEXT if text.isascii()]
    assert [*map(new.tokenizer.encode, plain)] == [*map(old.tokenizer.encode, plain)]

    text = " ".join(NEW)
    before, after = old.tokenizer.encode(text), new.tokenizer.encode(text)
    assert sum(i >= size for i in after) > 0.4 * len(after)
    if old.tokenizer.unk_id in before:
        assert after.count(old.tokenizer.unk_id) < 0.5 * before.count(old.tokenizer.unk_id)
    else:
        assert len(after) < 0.5 * len(before) and new.tokenizer.decode(after) == text
        word = Counter(text.split()).most_common(1)[0][0]
        (piece,), spelling = (m.tokenizer.encode(f" {word}", continued=True) for m in (new, old))
        torch.testing.assert_close(table_of(new)[piece], table_of(old)[spelling].mean(0))
    assert_exports_exactly(new, NEW[:8])


@pytest.mark.parametrize("origin", ORIGINS, indirect=True)
def test_trimming_keeps_the_corpus_as_it_was_and_any_text_encodable(origin):
    lines = TEXT[:12:2]
    old, new = xlm.load(origin), reshaped(origin, lines, trim_vocab=True, trim_keep="used")
    dropped = set(old.tokenizer.tokens) - set(new.tokenizer.tokens)
    assert len(dropped) > 30
    for text in lines:
        rows = [table_of(model)[model.tokenizer.encode(text)] for model in (old, new)]
        torch.testing.assert_close(*rows)
    for text in (*TEXT[:40], "Жук 漢字 🙂"):
        before, after = (m.tokenizer.decode(m.tokenizer.encode(text)) for m in (old, new))
        assert after == (before if "[UNK]" in new.tokenizer.tokens else text)
    assert_exports_exactly(new, [*lines, "Жук 漢字"])


@pytest.mark.parametrize("origin", ORIGINS, indirect=True)
def test_trimming_to_the_alphabet_splits_unseen_words_as_before(origin):
    words = sorted({word for text in TEXT for word in text.split() if word.isascii()})
    letters = {*"".join(words[::3])}
    unseen = [word for word in words if word not in words[::3] and letters.issuperset(word)]
    old, lines = xlm.load(origin).tokenizer, [" ".join(words[::3])] * 3

    def changed(keep):
        new = reshaped(origin, lines, trim_vocab=True, trim_keep=keep, overwrite=True).tokenizer
        assert len(new) < len(old) + 256  # byte tokens may be added
        return sum(
            [old.tokens[i] for i in old.encode(word)] != [new.tokens[i] for i in new.encode(word)]
            for word in unseen
        )

    assert changed("alphabet") == 0 < changed("used")


@pytest.mark.parametrize("task", ["classify", "masked"])
def test_trimming_keeps_unseen_words_whole_by_default(published, task):
    origin = published("bert")
    rows = write("rows.tsv", "text\tlabel\n" + "the dog\tyes\nthe cat\tno\n" * 9)
    data = rows if task == "classify" else write("text.txt", "the dog\nthe cat\n" * 9)
    flags = {"task": task, "train": data, "valid": data, "trim_vocab": True}
    old = xlm.load(origin).tokenizer
    new = xlm.train(init=origin, **flags, **STILL).tokenizer
    for text in filter(str.isascii, TEXT[:40]):
        assert [new.tokens[i] for i in new.encode(text)] == [
            old.tokens[i] for i in old.encode(text)
        ]


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama"])
def test_fewer_layers_keep_the_lowest(published, name):
    old, new = xlm.load(published(name)), reshaped(published(name), TEXT, layers=1)
    (before,), (after,) = old.tasks.values(), new.tasks.values()
    assert len(after.transformer.blocks) == 1 < len(before.transformer.blocks)
    torch.testing.assert_close(*(t.transformer.blocks[0].state_dict() for t in (before, after)))
    assert_exports_exactly(new, TEXT[:4])
    xlm.train(preset=new.path.parent / "options.toml", savedir="again", device="cpu")
    assert same_weights(new.path.parent, "again")


def test_extending_and_trimming_together_resume_and_repeat(published, corpus):
    data = [corpus, "xx=" + write("new.txt", "\n".join(NEW))]
    flags = STILL | {"init": published("xlm-roberta"), "task": "masked+translation", "train": data}
    flags |= {"extend_vocab": 50, "trim_vocab": True, "max_update": 4, "lr": 1e-4}
    flags |= {"best_metric": "loss", "calibrate": False}  # both would decode, which takes long
    whole = xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=2)
    xlm.train(re_training="checkpoints", device="cpu")
    xlm.train(preset="whole/options.toml", savedir="again", device="cpu")
    assert same_weights("whole", "checkpoints") and same_weights("whole", "again")
    assert whole.tokenizer.tokens[-2:] == ["<2de>", "<2en>"]


def test_languages_are_matched_by_name(train):
    old = train(task="masked", lang_embed=True, savedir="old").tasks["masked"].transformer
    data = [
        "xx=" + write("new.txt", "\n".join(NEW)),
        "de=" + write("de.txt", "\n".join(TEXT[1::2])),
    ]
    model = xlm.train(init="old", task="masked", train=data, extend_vocab=30, **STILL)
    assert model.languages == ("en", "de", "xx")
    rows = model.tasks["masked"].transformer.segment_embedding.weight
    torch.testing.assert_close(rows[:2], old.segment_embedding.weight)


def test_merges_are_those_of_counting_afresh_each_time():
    runs = Counter(tuple(word) for word in " ".join([*TEXT[:40], "aaaa aaaaa"]).split())
    learnt, expected = list(learn_merges(runs, str.__add__)), []
    spaced = {" " + "  ".join(run) + " ": count for run, count in runs.items()}
    while True:
        counts = Counter()
        for run, count in spaced.items():
            for pair in zip(run.split(), run.split()[1:], strict=False):
                counts[pair] += count
        a, b = best = min(counts, key=lambda pair: (-counts[pair], pair))
        if counts[best] < 2:
            break
        expected.append(best)
        spaced = {run.replace(f" {a}  {b} ", f" {a}{b} "): n for run, n in spaced.items()}
    assert learnt == expected


@pytest.mark.parametrize("freeze", [["embeddings"], ["1"], ["embeddings", "2"]])
@pytest.mark.parametrize("origin", ["ours", "bert"])
def test_what_is_frozen_stays_and_the_rest_learns(models, published, corpus, origin, freeze):
    init = models["masked"].path if origin == "ours" else published(origin)
    flags = STILL | {"init": init, "task": "masked", "train": corpus, "freeze": freeze}
    flags |= {"max_update": 4, "lr": None}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=2)
    after = xlm.train(re_training="checkpoints", device="cpu").tasks["masked"].transformer
    assert same_weights("whole", "checkpoints")
    frozen = [f"blocks.{layer}." for layer in range(int(freeze[-1]) if freeze[-1].isdigit() else 0)]
    if "embeddings" in freeze:
        frozen += ["embedding", "position_", "segment_", "output_bias"]
        frozen += ["norm"] if origin == "bert" else []
    for name, before in xlm.load(init).tasks["masked"].transformer.state_dict().items():
        if "key.bias" not in name:  # which changes no attention, and so has no gradient
            assert torch.equal(before, after.state_dict()[name]) == name.startswith(tuple(frozen))


def test_new_tokens_are_learnt_beside_frozen_embeddings(models, corpus):
    flags = STILL | {"init": models["masked"].path, "task": "translation", "train": corpus}
    flags |= {"freeze": "embeddings", "max_update": 12, "lr": None}
    xlm.train(**flags, stop_after=5)
    xlm.train(re_training="checkpoints", device="cpu")
    table = state_of("checkpoints")["weights"][EMBEDDING]
    assert torch.equal(table[:-2], table_of(models["masked"]))
    assert not torch.allclose(table[-1], table[-2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"freeze": "lowest"}, "a number of layers"),
        ({"freeze": ["1", "2"]}, "a number of layers"),
        ({"freeze": "3"}, "has 2 layers"),
        ({"freeze": "1", "init": None}, "--freeze is for a trained model"),
        ({"trim_vocab": True, "init": None}, "--trim-vocab is for a trained model"),
        ({"layers": 3}, "cannot change with --init"),
        ({"layers": 1, "adapter": "a"}, "all of its base's layers"),
        ({"architecture": "gpt2"}, "cannot change with --init"),
    ],
)
def test_mistaken_flags_are_refused(models, corpus, flags, message):
    with pytest.raises(xlm.OptionError, match=message):
        xlm.train(**{"init": models["causal"].path, "train": corpus} | flags)
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_checkpointing_activations_keeps_less_and_changes_nothing(train, architecture):
    flags = {"task": "masked", "layers": 3, "dropout": 0.2, "architecture": architecture}
    kept = Counter()
    for name in ("plain", "recomputed"):

        def count(tensor, name=name):
            kept[name] += tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            train(**flags, max_update=3, savedir=name, checkpoint_activations=name != "plain")
    assert same_weights("plain", "recomputed")
    assert kept["recomputed"] < 0.4 * kept["plain"]

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from seqeval.metrics import accuracy_score, classification_report

import xlm
from tests.distributed.launching import train_together
from tests.distributed.test_distributed import EXACT, assert_alike
from tests.huggingface.published import open_folder, save
from tests.support import SPECK, jsonl, metrics_of, same_weights, state_of, write
from tests.tag.test_files import CONLLU
from xlm.sample import sample_tagged
from xlm.tag.spans import Viterbi, spans_in, to_bio
from xlm.tag.task import Tagger
from xlm.training.sparse_adam import SparseAdam

SENTENCES = sample_tagged(300, seed=1)
UNSEEN = sample_tagged(60, seed=2)
FLAGS = {k: v for k, v in SPECK.items() if k != "batch_tokens"} | {"task": "tag"}
BRIEF = {"task": "tag", "max_update": 4, "bptt_len": 32, "device": "cpu", "threads": 1}


def conll(path, sentences):
    return write(path, "\n".join("".join(f"{w} {t}\n" for w, t in each) for each in sentences))


def words_of(sentences):
    return [[word for word, _ in each] for each in sentences]


def is_valid(tags):
    return all(b[0] != "I" or a[1:] == b[1:] for a, b in itertools.pairwise(["O", *tags]))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return "en=" + conll(tmp_path_factory.mktemp("tagged") / "train.txt", SENTENCES)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, data):
    flags = FLAGS | {
        "embed_dim": 32,
        "layers": 2,
        "heads": 4,
        "savedir": tmp_path_factory.mktemp("run"),
    }
    return xlm.train(**flags, train=data, valid=data, max_epoch=6)


def test_it_learns_and_is_chosen_by_f1(tagger):
    assert tagger.evaluate("en=" + conll("test.txt", UNSEEN))["tag/en/f1"] > 0.9
    rows = [row for row in metrics_of(tagger.path.parent) if "valid/f1" in row]
    assert state_of(tagger.path)["progress"]["scores"]["valid/tag/en/f1"] == max(
        row["valid/f1"] for row in rows
    )
    assert state_of(tagger.path)["args"]["best_metric"] == "valid/f1"


def test_scores_are_seqevals_also_with_long_sentences_and_unknown_types(tagger):
    chance, tags = random.Random(0), ["O", "I-LOC", "B-LOC", "I-DATE", "B-PER", "I-PER"]
    noisy = [
        [(w, t if chance.random() < 0.9 else chance.choice(tags)) for w, t in s] for s in UNSEEN
    ]
    noisy.append([pair for sentence in noisy for pair in sentence])
    with pytest.warns(xlm.XLMWarning, match="PER.*count as wrong"):
        scores = tagger.evaluate(["ha=" + conll("a.txt", noisy), "en=" + conll("b.txt", UNSEEN)])
    gold = [[tag for _, tag in each] for each in noisy]
    found = [each.tags for each in tagger.tag(words_of(noisy))]
    report = classification_report(gold, found, output_dict=True, zero_division=0)
    expected = {f"f1_{kind}": report[kind]["f1-score"] for kind in ("LOC", "DATE", "PER")}
    expected |= {name: report["micro avg"][name] for name in ("precision", "recall")}
    expected |= {"f1": report["micro avg"]["f1-score"]}
    expected["accuracy"] = accuracy_score(list(map(to_bio, gold)), found)
    assert {name: scores[f"tag/ha/{name}"] for name in expected} == pytest.approx(expected)
    assert 0.1 < scores["tag/ha/f1"] < scores["tag/en/f1"]


def test_viterbi_finds_the_best_valid_sequence():
    tags, rng = ["O", "B-A", "I-A", "B-C", "I-C"], np.random.default_rng(0)
    for logits in rng.normal(size=(20, 4, 5)):
        valid = (p for p in itertools.product(range(5), repeat=4) if is_valid([tags[i] for i in p]))
        assert Viterbi(tags).best_path(logits) == list(
            max(valid, key=lambda p: logits[range(4), p].sum())
        )


def test_only_spans_that_are_likelier_than_not_stay():
    tags, rng = ["B-A", "I-A", "O", "B-C", "I-C"], np.random.default_rng(0)
    paths = [p for p in itertools.product(range(5), repeat=4) if is_valid([tags[i] for i in p])]
    viterbi, fates = Viterbi(tags), []

    def spans(path):
        return spans_in([tags[i] for i in path])

    for logits in 2 * rng.normal(size=(40, 4, 5)):
        shares = torch.tensor([logits[range(4), p].sum() for p in paths]).softmax(0).tolist()
        best = spans(viterbi.best_path(logits))
        chances = [
            sum(s for s, p in zip(shares, paths, strict=True) if b in spans(p)) for b in best
        ]
        fates += (stay := [chance > 0.5 for chance in chances])
        assert spans(viterbi.confident(logits)) == list(itertools.compress(best, stay))
    assert 10 < sum(fates) < len(fates) - 10


def test_without_an_outside_tag_every_word_stays_in_a_span():
    assert Viterbi(["B", "I"]).confident(np.array([[0, 0], [0, 0.1], [0.1, 0]])) == [0, 1, 0]


def test_spans_end_before_their_end():
    found = spans_in(["I-A", "I-A", "I-B", "O", "S-A", "B-A", "E-A", "E-A"])
    assert [tuple(vars(span).values()) for span in found] == [
        ("A", 0, 2), ("B", 2, 3), ("A", 4, 5), ("A", 5, 7), ("A", 7, 8),
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"])
def test_every_word_gets_one_valid_tag_and_the_export_has_its_logits(published, name, data):
    model = xlm.train(init=published(name), train=data, trim_vocab=True, **BRIEF)
    odd = ["\u200b", "\xad", "", "x" * 900, "<mask>", "[SEP]", "a b", *"word " * 200]
    tagged, empty = model.tag([odd, []])
    assert tagged.words == odd and len(tagged.tags) == len(odd) and is_valid(tagged.tags)
    assert empty == xlm.Tagged([], [], [])
    assert_exports(model)


def assert_exports(model, split=False):
    (task,), (theirs, tokenizer) = model.tasks.values(), open_folder(model.export("out"))
    assert type(theirs).__name__.endswith("ForTokenClassification")
    assert tuple(theirs.config.id2label.values()) == task.labels
    words = min(words_of(UNSEEN), key=lambda words: abs(len(words) - 6))
    encoded = tokenizer(words if split else " ".join(words), is_split_into_words=split)
    firsts = [encoded.word_ids().index(n) for n in range(len(words))]
    logits = theirs(ids := torch.tensor([encoded.input_ids])).logits.detach()
    torch.testing.assert_close(task(ids), logits, atol=1e-4, rtol=0)
    best = Viterbi(task.labels).confident(logits[0, firsts].numpy())
    assert model.tag(" ".join(words)).tags == [task.labels[i] for i in best]


def test_our_own_exports_and_comes_back(tagger, monkeypatch):
    assert_exports(tagger, split=True)
    assert "is_split_into_words" not in Path("out/README.md").read_text()
    sentences = words_of(UNSEEN)
    # An imported tagger takes each word's best tag, which Viterbi overrules where it is unsure.
    monkeypatch.setattr(tagger.tasks["tag"], "viterbi", None)
    assert xlm.load("out").tag(sentences) == tagger.tag(sentences)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "distilbert", "modernbert"])
def test_a_published_tagger_tags_as_it_does_and_keeps_its_head(name, data):
    labels = ["O", "I-LOC", "B-LOC", "B-DATE", "I-DATE", "I-PER"]
    folder = save(name, "model", "ForTokenClassification", id2label=dict(enumerate(labels)))
    (theirs, tokenizer), words = open_folder(folder), words_of(UNSEEN)[0]
    encoded = tokenizer(" ".join(words))
    best = theirs(torch.tensor([encoded.input_ids])).logits[0].argmax(1)
    expected = [labels[best[encoded.word_ids().index(n)]] for n in range(len(words))]
    assert xlm.load(folder).tag([words])[0].tags == to_bio(expected)
    tuned = xlm.train(init=folder, train=data, **BRIEF | {"task": None}).tasks["tag"]
    torch.testing.assert_close(tuned.output.weight, theirs.classifier.weight, atol=0.01, rtol=0)


def test_a_long_sentence_is_tagged_like_its_parts(tagger):
    (whole,) = tagger.tag([[word for words in words_of(UNSEEN) for word in words]])
    gold = [tag for sentence in UNSEEN for _, tag in sentence]
    assert accuracy_score([gold], [whole.tags]) > 0.9 > gold.count("O") / len(gold)


@pytest.mark.parametrize(
    "more",
    [
        {"bptt_len": 4},
        {"tokenizer": "char"},
        {"task": "tag+masked", "tokenizer": "word"},
        {"init": "masked", "adapter": "names:4"},
        {"init": "translation"},
    ],
)
def test_resuming_is_exact(models, data, more):
    flags = FLAGS | more | {"train": data, "max_update": 8}
    if "init" in more:
        flags = BRIEF | more | {"train": data, "max_update": 8, "init": models[more["init"]].path}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=3)
    model = xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")
    assert len(model.tag("We sleep in the garden .").tags) == 6
    if "adapter" in more:
        base, file = models["masked"], str(model.export("a.adapter", as_="adapter"))
        assert base.tag("We sleep here", adapter=file) == model.tag("We sleep here")


def test_two_processes_train_as_one(data):
    flags = EXACT | {"task": "tag", "train": data, "bptt_len": 8}
    train_together(2, [flags | {"savedir": "two"}, flags | {"savedir": "shards", "shard": True}])
    xlm.train(**flags, savedir="one")
    assert_alike("two", "one")
    assert_alike("shards", "one")


def test_generate_reads_lines_conll_and_json(tagger, cli):
    def generate(path, *flags):
        status, output, _ = cli("generate", "--checkpoint", tagger.path, "--input", path, *flags)
        assert status == 0
        return output

    sentence = "We sleep in the garden ."
    words, tags = sentence.split(), ["O", "O", "B-LOC", "I-LOC", "I-LOC", "O"]
    lines, written = write("a.txt", f"{sentence}\n\n{sentence}\n"), " ".join(tags)
    assert generate(lines) == f"{written}\n\n{written}\n"
    first, blank, _ = map(json.loads, generate(lines, "--format", "jsonl").splitlines())
    span = {"type": "LOC", "start": 2, "end": 5, "text": "in the garden"}
    assert first == {"text": written, "words": words, "tags": tags, "spans": [span]}
    assert blank == {"text": "", "words": [], "tags": [], "spans": []}

    given = "-DOCSTART- O\n\n" + "".join(f"{word} O\n" for word in words) + "\n"
    expected = "".join(f"{word} O {tag}\n" for word, tag in zip(words, tags, strict=True))
    assert generate(write("b.txt", given)) == f"-DOCSTART- O\n\n{expected}\n"
    assert json.loads(generate("b.txt", "--format", "jsonl")) == first
    bare = generate(write("c.txt", "\n".join([*words, "", *words])))
    assert bare.startswith(expected.replace(" O ", "\t") + "\nWe\tO\n")
    assert generate(jsonl("d.jsonl", [{"tokens": words}])) == f"{written}\n"


def test_conllu_goes_in_and_out(cli):
    path = write("en_x-ud-train.conllu", CONLLU * 20)
    model = xlm.train(**FLAGS, train=path, valid=path, max_epoch=10)
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/accuracy"
    assert model.evaluate(path, metrics="accuracy") == {"tag/en/accuracy": 1}
    blank = CONLLU.replace("AUX", "_").replace("PART", "_").replace("VERB", "X")
    assert cli("generate", "--input", write("new.conllu", blank))[1] == CONLLU
    assert model.tag("Do n't go").spans == []
    with pytest.raises(xlm.DataError, match="another column"):
        model.evaluate(path, columns="xpos")


def test_numbers_are_named_by_labels():
    path = jsonl("a.jsonl", [{"tokens": ["a", "b", "c"], "ner_tags": [1, 2, 0]}] * 30)
    flags = FLAGS | {"train": path, "valid": path, "max_epoch": 10}
    assert xlm.train(**flags, labels=["O", "B-X", "I-X"]).tag("a b c").spans == [
        xlm.Span("X", 0, 2)
    ]
    with pytest.warns(xlm.XLMWarning, match="--labels"):
        xlm.train(**flags)


def test_wrong_data_and_wrong_models_are_named(models, data):
    with pytest.raises(xlm.DataError, match="needs tagged words"):
        xlm.train(**FLAGS, train=write("a.txt", "One\nAnd two\nAnd then three\n"))
    with pytest.raises(xlm.DataError, match="right column"):
        xlm.train(**FLAGS, train=conll("b.txt", [[("a", n)] for n in range(99)]))
    with pytest.raises(xlm.DataError, match="--labels"):
        xlm.train(**FLAGS, train=data, labels=["O", "B-LOC", "I-LOC"])
    with pytest.raises(xlm.CheckpointError, match="--task tag"):
        models["masked"].tag("A dog")


def test_the_sample_trains(cli):
    status, _, log = cli("train", "--task", "tag", "--max-update", 2, "--layers", 1)
    assert status == 0 and "B-DATE" in log and "f1: " in log


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam"])
def test_sparse_updates_of_the_embeddings_equal_dense_ones(data, optimizer, monkeypatch):
    flags = FLAGS | {"train": data, "optimizer": optimizer, "batch_size": 2, "max_update": 12}
    steps, step = [], SparseAdam.step
    monkeypatch.setattr(SparseAdam, "step", lambda self: steps.append(step(self)))
    xlm.train(**flags, stop_after=5, savedir="sparse")
    xlm.train(re_training="sparse", device="cpu")
    monkeypatch.setattr(Tagger, "predicts_tokens", True)
    xlm.train(**flags, savedir="dense")
    assert len(steps) == 12
    for part in ("weights", "optimizer"):
        torch.testing.assert_close(state_of("sparse")[part], state_of("dense")[part])


def test_trimming_adds_tokens_only_where_words_fall_apart(data):
    base = xlm.train(**FLAGS | {"vocab_size": 1000}, train=data, max_update=1, savedir="base")

    def added(train, **flags):
        model = xlm.train(**BRIEF, init="base", train=train, trim_vocab=True, **flags)
        return len({*model.tokenizer.tokens} - {*base.tokenizer.tokens})

    backwards = conll("new.txt", [[(w[::-1] * 2, tag) for w, tag in each] for each in SENTENCES])
    assert added(data) == added(backwards, extend_vocab=0) == 0 < added(backwards)


def accented(word):
    return "".join(c + "\u0323\u0301" * (c in "aeiou") for c in word)


@pytest.mark.parametrize("name", ["xlm-roberta", "roberta"])
def test_trimming_strips_accents_that_the_model_lacks_and_users_keep_theirs(published, name, data):
    marked = conll("marked.txt", [[(accented(w), t) for w, t in each] for each in SENTENCES])

    def strips(train, **flags):
        flags |= {"init": published(name), "trim_vocab": True, "overwrite": True}
        encode = xlm.train(**BRIEF, train=train, **flags).tokenizer.encode
        assert encode("తెలుగు") != encode("తలగ")  # its vowels are marks too
        return encode(accented("the house")) == encode("the house")

    assert [strips(data), strips(marked, strip_accents=False), strips(marked)] == [0, 0, 1]
    xlm.train(re_training="checkpoints", max_update=6, device="cpu")
    model, words = xlm.load("checkpoints"), list(map(accented, words_of(UNSEEN)[0]))
    assert model.tag([words])[0].words == words
    theirs = open_folder(model.export("out"))[1](" ".join(words), add_special_tokens=False)
    assert theirs.input_ids == model.tokenizer.encode(" ".join(words_of(UNSEEN)[0]))


@pytest.mark.parametrize("has_base", [False, True])
def test_only_a_published_model_strips_accents(tagger, data, has_base):
    with pytest.raises(xlm.OptionError, match=r"--strip-accents is for a (published|trained)"):
        xlm.train(**BRIEF, train=data, strip_accents=True, init=tagger.path if has_base else None)


@pytest.mark.parametrize(
    ("base", "flags", "expected"),
    [
        ({}, {}, (0.003, 0.3, 0.15)),
        ({}, {"lr": 0.02, "subword_dropout": 0}, (0.02, 0.3, 0)),
        ({"tokenizer": "word"}, {}, (0.003, 0.3, 0)),
        ({"dropout": 0.1}, {"optimizer": "adamw"}, (None, 0.1, 0)),
    ],
)
def test_our_own_model_is_tuned_gently_and_resumes_exactly(data, base, flags, expected):
    xlm.train(**FLAGS | base, train=data, max_update=1, savedir="base")
    flags = BRIEF | flags | {"init": "base", "train": data}
    options = xlm.train(**flags, savedir="whole").tasks["tag"].options
    assert (options.lr, options.dropout, options.subword_dropout) == expected
    xlm.train(**flags, stop_after=2)
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")

import itertools
import json
import random
import re
from pathlib import Path

import pytest
import torch
from seqeval.metrics import accuracy_score, classification_report

import xlm
from tests.distributed.launching import train_together
from tests.distributed.test_distributed import EXACT, assert_alike
from tests.huggingface.published import open_folder, save
from tests.support import SPECK, jsonl, metrics_of, same_weights, state_of, write
from tests.tag.test_files import CONLLU
from tests.tag.test_spans import is_valid
from xlm.sample import sample_tagged
from xlm.tag.spans import Viterbi, to_bio

SENTENCES = sample_tagged(300, seed=1)
UNSEEN = sample_tagged(60, seed=2)
FLAGS = SPECK | {"task": "tag"}
del FLAGS["batch_tokens"]  # a tagger's batches are counted in sentences
# For runs that take their sizes from --init.
BRIEF = {"task": "tag", "max_update": 4, "bptt_len": 32, "device": "cpu", "threads": 1}


def conll(path, sentences):
    blocks = []
    for sentence in sentences:
        blocks.append("".join(f"{word} {tag}\n" for word, tag in sentence))
    return write(path, "\n".join(blocks))


def words_of(sentence):
    return [word for word, _ in sentence]


def tags_of(sentence):
    return [tag for _, tag in sentence]


def joined(sentences):
    """One long sentence."""
    return list(itertools.chain.from_iterable(sentences))


def respelt(sentences, respell):
    new_sentences = []
    for sentence in sentences:
        new_sentences.append([(respell(word), tag) for word, tag in sentence])
    return new_sentences


def first_pieces(encoding, words):
    """The place of each word's first piece, in what a tokenizer of transformers has returned."""
    return [encoding.word_ids().index(word) for word in range(len(words))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return "en=" + conll(tmp_path_factory.mktemp("tagged") / "train.txt", SENTENCES)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, data):
    flags = FLAGS | {"embed_dim": 32, "layers": 2, "heads": 4, "max_epoch": 6, "ngrams": False}
    return xlm.train(**flags, train=data, valid=data, savedir=tmp_path_factory.mktemp("run"))


def test_it_learns_and_is_chosen_by_f1(tagger):
    assert tagger.evaluate("en=" + conll("test.txt", UNSEEN))["tag/en/f1"] > 0.9
    scores = [row["valid/f1"] for row in metrics_of(tagger.path.parent) if "valid/f1" in row]
    best = state_of(tagger.path)
    assert best["args"]["best_metric"] == "valid/f1"
    assert best["progress"]["scores"]["valid/tag/en/f1"] == max(scores)


def with_random_tags(sentences, tags, share):
    rng = random.Random(0)
    noisy_sentences = []
    for sentence in sentences:
        noisy_sentence = []
        for word, tag in sentence:
            if rng.random() >= 1 - share:
                tag = rng.choice(tags)
            noisy_sentence.append((word, tag))
        noisy_sentences.append(noisy_sentence)
    return noisy_sentences


def test_scores_are_seqevals_also_with_long_sentences_and_unknown_types(tagger):
    noisy = with_random_tags(UNSEEN, ["O", "I-LOC", "B-LOC", "I-DATE", "B-PER", "I-PER"], 0.1)
    noisy.append(joined(noisy))
    with pytest.warns(xlm.XLMWarning, match="PER.*count as wrong"):
        scores = tagger.evaluate(["ha=" + conll("a.txt", noisy), "en=" + conll("b.txt", UNSEEN)])

    gold = [tags_of(sentence) for sentence in noisy]
    results = tagger.tag([words_of(sentence) for sentence in noisy])
    predicted = [result.tags for result in results]
    report = classification_report(gold, predicted, output_dict=True, zero_division=0)
    expected = {
        "accuracy": accuracy_score([to_bio(tags) for tags in gold], predicted),
        "precision": report["micro avg"]["precision"],
        "recall": report["micro avg"]["recall"],
        "f1": report["micro avg"]["f1-score"],
        "f1_LOC": report["LOC"]["f1-score"],
        "f1_DATE": report["DATE"]["f1-score"],
        "f1_PER": report["PER"]["f1-score"],
    }
    for name, score in expected.items():
        assert scores[f"tag/ha/{name}"] == pytest.approx(score), name
    assert 0.1 < scores["tag/ha/f1"] < scores["tag/en/f1"]


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"])
def test_every_word_gets_one_valid_tag_and_the_export_has_its_logits(published, name, data):
    model = xlm.train(init=published(name), train=data, trim_vocab=True, ngrams=False, **BRIEF)
    odd = ["\u200b", "\xad", "", "x" * 900, "<mask>", "[SEP]", "a b", *"word " * 200]
    tagged, empty = model.tag([odd, []])
    assert tagged.words == odd
    assert len(tagged.tags) == len(odd)
    assert is_valid(tagged.tags)
    assert empty == xlm.Tagged([], [], [])
    assert_exports(model)


def assert_exports(model, is_split_into_words=False):
    task = model.tasks["tag"]
    theirs, tokenizer = open_folder(model.export("out"))
    assert type(theirs).__name__.endswith("ForTokenClassification")
    assert tuple(theirs.config.id2label.values()) == task.labels

    # About six words fit in one window, and transformers has no windows.
    words = words_of(min(UNSEEN, key=lambda sentence: abs(len(sentence) - 6)))
    text = words if is_split_into_words else " ".join(words)
    encoding = tokenizer(text, is_split_into_words=is_split_into_words)
    ids = torch.tensor([encoding.input_ids])
    logits = theirs(ids).logits.detach()
    # Two implementations in float32 round differently. A wrong weight would show in tenths.
    torch.testing.assert_close(task(ids), logits, atol=1e-4, rtol=0)
    path = Viterbi(task.labels).confident(logits[0, first_pieces(encoding, words)].numpy())
    assert model.tag(" ".join(words)).tags == [task.labels[index] for index in path]


def test_our_own_exports_and_comes_back(tagger):
    assert_exports(tagger, is_split_into_words=True)
    assert "is_split_into_words" not in Path("out/README.md").read_text()

    # An imported tagger takes each word's best tag, which Viterbi overrules where it is unsure.
    task = tagger.tasks["tag"]
    _, tokenizer = open_folder("out")
    imported = xlm.load("out")
    for sentence in UNSEEN:
        words = words_of(sentence)
        encoding = tokenizer(words, is_split_into_words=True)
        logits = task(torch.tensor([encoding.input_ids]))[0, first_pieces(encoding, words)]
        best_tags = [task.labels[index] for index in logits.argmax(1)]
        assert imported.tag([words])[0].tags == to_bio(best_tags)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "distilbert", "modernbert"])
def test_a_published_tagger_tags_as_it_does_and_keeps_its_head(name, data):
    labels = ["O", "I-LOC", "B-LOC", "B-DATE", "I-DATE", "I-PER"]
    folder = save(name, "model", "ForTokenClassification", id2label=dict(enumerate(labels)))
    theirs, tokenizer = open_folder(folder)
    words = words_of(UNSEEN[0])
    encoding = tokenizer(" ".join(words))
    logits = theirs(torch.tensor([encoding.input_ids])).logits[0, first_pieces(encoding, words)]
    best_tags = [labels[index] for index in logits.argmax(1)]
    assert xlm.load(folder).tag([words])[0].tags == to_bio(best_tags)

    tuned = xlm.train(init=folder, train=data, **BRIEF | {"task": None}).tasks["tag"]
    # Four updates at the rate of fine-tuning move a weight by far less than this.
    torch.testing.assert_close(tuned.output.weight, theirs.classifier.weight, atol=0.01, rtol=0)


def test_a_long_sentence_is_tagged_like_its_parts(tagger):
    sentence = joined(UNSEEN)
    (result,) = tagger.tag([words_of(sentence)])
    gold = tags_of(sentence)
    accuracy_of_all_outside = gold.count("O") / len(gold)
    assert accuracy_score([gold], [result.tags]) > 0.9 > accuracy_of_all_outside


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
        adapter = str(model.export("a.adapter", as_="adapter"))
        assert models["masked"].tag("We sleep here", adapter=adapter) == model.tag("We sleep here")


@pytest.mark.slow
def test_two_processes_train_as_one(data):
    flags = EXACT | {"task": "tag", "train": data, "bptt_len": 8}
    train_together(2, [flags | {"savedir": "two"}, flags | {"savedir": "shards", "shard": True}])
    xlm.train(**flags, savedir="one")
    assert_alike("two", "one")
    assert_alike("shards", "one")


WORDS = ["We", "sleep", "in", "the", "garden", "."]
TAGS = ["O", "O", "B-LOC", "I-LOC", "I-LOC", "O"]
LINE_OF_TAGS = "O O B-LOC I-LOC I-LOC O"
RECORD = {
    "text": LINE_OF_TAGS,
    "words": WORDS,
    "tags": TAGS,
    "spans": [{"type": "LOC", "start": 2, "end": 5, "text": "in the garden"}],
}


@pytest.fixture
def generate(tagger, cli):
    def run(path, *flags):
        status, output, _ = cli("generate", "--checkpoint", tagger.path, "--input", path, *flags)
        assert status == 0
        return output

    return run


def rows(template):
    return "".join(template.format(word, tag) for word, tag in zip(WORDS, TAGS, strict=True))


def test_generate_tags_each_line(generate):
    sentence = " ".join(WORDS)
    path = write("a.txt", f"{sentence}\n\n{sentence}\n")
    assert generate(path) == f"{LINE_OF_TAGS}\n\n{LINE_OF_TAGS}\n"
    first, blank, _ = map(json.loads, generate(path, "--format", "jsonl").splitlines())
    assert [sentence[start:end] for start, end in first.pop("offsets")] == WORDS
    span = RECORD["spans"][0] | {"start_char": 9, "end_char": 22}
    assert first == RECORD | {"sentence": sentence, "spans": [span]}
    empty = {"text": "", "words": [], "tags": [], "spans": [], "sentence": "", "offsets": []}
    assert blank == empty


def test_generate_adds_a_column_to_conll(generate):
    path = write("a.txt", "-DOCSTART- O\n\n" + rows("{} O\n") + "\n")
    assert generate(path) == "-DOCSTART- O\n\n" + rows("{} O {}\n") + "\n"
    assert json.loads(generate(path, "--format", "jsonl")) == RECORD

    only_words = write("b.txt", "\n".join([*WORDS, "", *WORDS]))
    assert generate(only_words).startswith(rows("{}\t{}\n") + "\nWe\tO\n")


def test_generate_tags_the_words_of_json_lines(generate):
    assert generate(jsonl("a.jsonl", [{"tokens": WORDS}])) == f"{LINE_OF_TAGS}\n"


def test_conllu_goes_in_and_out(cli):
    path = write("en_x-ud-train.conllu", CONLLU * 20)
    model = xlm.train(**FLAGS, train=path, valid=path, max_epoch=10)
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/accuracy"
    scores = model.evaluate(path)
    assert scores["tag/en/accuracy"] == 1
    assert scores["tag/en/accuracy_floor"] == pytest.approx(1 / 3)
    blank = CONLLU.replace("AUX", "_").replace("PART", "_").replace("VERB", "X")
    assert cli("generate", "--input", write("new.conllu", blank))[1] == CONLLU
    assert model.tag("Do n't go").spans == []
    with pytest.raises(xlm.DataError, match="another column"):
        model.evaluate(path, columns="xpos")


TREEBANK = (
    "1\tAde\tade\tPROPN\tPROPN\tCase=Loc|Number[psor]=Sing\t2\tnsubj\t_\tLang=yo|SpaceAfter=No\n"
    "2\tsleeps\tsleep\tVERB\tVERB\t_\t0\troot\t_\tLang=en\n"
    "3\t.\t.\tPUNCT\tPUNCT\t_\t2\tpunct\t_\t_\n\n"
)


@pytest.mark.parametrize(
    ("column", "gold", "wrong"),
    [
        ("Lang", "Lang=yo", "Lang=en"),
        ("Number[psor]", "=Sing", "=Plur"),
        ("3", "\tade", "\t_"),
        ("xpos", "VERB\t_", "X\t_"),
    ],
)
def test_predictions_replace_the_conllu_column_that_was_read(cli, column, gold, wrong):
    path = write("train.txt", TREEBANK * 20)
    xlm.train(**FLAGS, train=path, valid=path, columns=column, max_epoch=10)
    changed = write("new.txt", TREEBANK.replace(gold, wrong))
    assert cli("generate", "--input", changed)[1] == TREEBANK


def retagged(sentences, respell):
    new_sentences = []
    for sentence in sentences:
        new_sentences.append([(word, respell(tag)) for word, tag in sentence])
    return new_sentences


def with_underscore(tag):
    return tag.replace("-", "_")


@pytest.mark.parametrize("respell", [with_underscore, str.lower])
def test_a_tagger_is_scored_on_any_spelling(tagger, respell):
    scores = tagger.evaluate("en=" + conll("a.txt", retagged(UNSEEN, respell)))
    assert scores == tagger.evaluate("en=" + conll("b.txt", UNSEEN))


@pytest.mark.parametrize(
    ("gold", "labels", "answer"),
    [
        ("B_X I_X O", [], "B-X I-X O"),
        ("B_X I_X O", ["O", "B_X", "I_X"], "B_X I_X O"),
        ("X-B X-E O", ["O", "X-B", "X-E"], "X-B X-E O"),
        ("PERSON PERSON O", [], "PERSON PERSON O"),
    ],
)
def test_every_spelling_gives_spans_and_f1(gold, labels, answer):
    path = conll("a.txt", [list(zip("abc", gold.split(), strict=True))] * 30)
    model = xlm.train(**FLAGS, train=path, valid=path, labels=labels, max_epoch=10)
    assert state_of("checkpoints")["args"]["best_metric"] == "valid/f1"
    assert model.evaluate(path)["tag/und/f1"] == 1
    tagged = model.tag("a b c")
    assert " ".join(tagged.tags) == answer
    assert [(span.start, span.end) for span in tagged.spans] == [(0, 2)]


@pytest.mark.parametrize(
    "gold",
    [
        "O O B_LOC I_LOC I_LOC O",
        "o o b-loc i-loc i-loc o",
        "O O LOC-B LOC-I LOC-I O",
        "O O I-LOC I-LOC I-LOC O",
        "O O B-LOC M-LOC E-LOC O",
        "O O LOC LOC LOC O",
    ],
)
def test_generate_writes_tags_as_the_gold_column_has_them(generate, gold):
    lines = [f"{word},{tag}" for word, tag in zip(WORDS, gold.split(), strict=True)]
    output = generate(write("a.csv", "\n".join(["Names", "Token,Entity", *lines])))
    tagged_lines = [f"{line},{tag}" for line, tag in zip(lines, gold.split(), strict=True)]
    assert output.splitlines() == ["Names", "Token,Entity,predicted", *tagged_lines]


def test_generate_keeps_irregular_lines_and_tags_their_words(generate):
    text = rows("{} {}\n").replace("sleep O", " O\nsleep")
    expected = rows("{0} {1} {1}\n").replace("sleep O", " O\nsleep")
    assert generate(write("a.conll", text)) == expected


def test_offsets_train_and_score_a_tagger():
    record = {"text": "Musa visits Kano, they say.", "label": [[0, 4, "PER"], [12, 16, "LOC"]]}
    path = jsonl("a.jsonl", [record] * 30)
    model = xlm.train(**FLAGS, train=path, valid=path, max_epoch=10)
    assert model.evaluate(path)["tag/und/f1_LOC"] == 1
    spans = model.tag("Musa visits Kano , they say .").spans
    assert spans == [xlm.Span("PER", 0, 1), xlm.Span("LOC", 2, 3)]


def test_a_text_has_a_stated_limit(tagger):
    text = "teacher " * 200_000
    with pytest.raises(xlm.DataError, match="over 1,000,000 characters"):
        tagger.tag(text)
    with pytest.raises(xlm.DataError, match="over 1,000,000 characters"):
        xlm.train(**FLAGS, train=write("a.txt", text))


def test_numbers_are_named_by_labels():
    path = jsonl("a.jsonl", [{"tokens": ["a", "b", "c"], "ner_tags": [1, 2, 0]}] * 30)
    flags = FLAGS | {"train": path, "valid": path, "max_epoch": 10}
    model = xlm.train(**flags, labels=["O", "B-X", "I-X"])
    assert model.tag("a b c").spans == [xlm.Span("X", 0, 2)]
    with pytest.raises(xlm.DataError, match=r"ner_tags .* are numbers.*--labels 0 1 2"):
        xlm.train(**flags, overwrite=True)
    assert xlm.train(**flags, labels=["0", "1", "2"], overwrite=True).tag("a b c").tags == [
        "1",
        "2",
        "0",
    ]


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
    assert status == 0
    assert "B-DATE" in log
    assert "f1: " in log


def test_trimming_adds_tokens_only_where_words_fall_apart(data):
    base = xlm.train(**FLAGS | {"vocab_size": 1000}, train=data, max_update=1, savedir="base")

    def added_tokens(train, **flags):
        model = xlm.train(**BRIEF, init="base", train=train, trim_vocab=True, **flags)
        return set(model.tokenizer.tokens) - set(base.tokenizer.tokens)

    foreign = conll("new.txt", respelt(SENTENCES, lambda word: word[::-1] * 2))
    assert not added_tokens(data)
    assert not added_tokens(foreign, extend_vocab=0)
    assert added_tokens(foreign)


def accented(word):
    """Give each vowel a dot below and an acute accent, as Yorùbá may."""
    return re.sub("[aeiou]", "\\g<0>\u0323\u0301", word)


@pytest.mark.parametrize("name", ["xlm-roberta", "roberta"])
def test_accents_are_stripped_only_on_request_and_users_keep_theirs(published, name):
    marked = conll("marked.txt", respelt(SENTENCES, accented))

    def strips(train, **flags):
        flags |= {"init": published(name), "trim_vocab": True, "overwrite": True}
        encode = xlm.train(**BRIEF, train=train, **flags).tokenizer.encode
        assert encode("తెలుగు") != encode("తలగ")  # its vowels are marks too
        return encode(accented("the house")) == encode("the house")

    assert not strips(marked)
    assert strips(marked, strip_accents=True)

    xlm.train(re_training="checkpoints", max_update=6, device="cpu")
    model = xlm.load("checkpoints")
    plain_words = words_of(UNSEEN[0])
    words = [accented(word) for word in plain_words]
    assert model.tag([words])[0].words == words
    _, tokenizer = open_folder(model.export("out", ngrams=False))
    encoding = tokenizer(" ".join(words), add_special_tokens=False)
    assert encoding.input_ids == model.tokenizer.encode(" ".join(plain_words))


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
        ({"dropout": 0.1}, {"optimizer": "adamw"}, (0.002, 0.1, 0)),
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

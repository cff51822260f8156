import gzip

import pytest
import torch

import xlm
from tests.support import SPECK, state_of, write
from xlm.finetune.word_vectors import VectorFile
from xlm.nn.transformer import TransformerConfig
from xlm.text.learn import learn_listed

GLOVE = "The 9 9 9\nthe 1 0 2\nDog 0 1 -1\n. . . 5 5 5\nzebra 3 3 3\n"
WORDS = xlm.Tokenizer.learn(["the the dog dog cat"], kind="word")


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "5 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff" + GLOVE.replace("\n", "\r\n"),
        GLOVE.replace("1 0 2", "1\t0\t2e0"),
        gzip.compress(GLOVE.encode(), mtime=0),
    ],
)
def test_text_formats(content):
    vectors = VectorFile(write("vectors.txt", content)).read(WORDS)
    assert {WORDS.tokens[i]: v.tolist() for i, v in vectors.items()} == {
        "the": [1, 0, 2],
        "dog": [0, 1, -1],
    }


def test_a_cased_word_takes_its_own_vector_or_else_that_of_another_case():
    cased = xlm.Tokenizer(learn_listed(["the The Zebra dog"], "word", size=0, lower=False))
    vectors = VectorFile(write("vectors.txt", GLOVE)).read(cased)
    assert {cased.tokens[i]: vector.tolist() for i, vector in vectors.items()} == {
        "The": [9, 9, 9],
        "the": [1, 0, 2],
        "Zebra": [3, 3, 3],
        "dog": [0, 1, -1],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a 1 2\nthe 1\n", "line 2"),
        ("a 1 2\nthe 1.5 2.5 3.5\n", "line 2"),
        ("a 1 2\nthe 1 nan\n", "line 2"),
        ("a 0,5 0,1\n", "line 1"),
        ("3 2\na 1 2\n", "cut short"),
        ("", "no vectors"),
        (b"2 3\nthe " + bytes(range(256)), "binary"),
    ],
)
def test_bad_vectors_are_named(content, message):
    with pytest.raises(xlm.DataError, match=message):
        VectorFile(write("vectors.txt", content)).read(WORDS)


@pytest.mark.parametrize("width", [3, 16, 40])
def test_embeddings_start_with_the_vectors_angles(corpus, width):
    words = ["the", "die", "not"]
    vectors = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    rows = (" ".join([w, *map(str, v)]) for w, v in zip(words, vectors.tolist(), strict=True))
    trainer = xlm.Trainer(**SPECK, train=corpus, embed_path=write("v.vec", "\n".join(rows)))
    trainer.request_stop()
    ids = trainer.run().tokenizer.encode(" ".join(words))
    learnt = state_of("checkpoints")["weights"]["transformer.embedding.weight"][ids]
    learnt -= TransformerConfig(**state_of("checkpoints")["model"]).embed_std  # what all share
    ours = torch.nn.functional.normalize(learnt)
    theirs = torch.nn.functional.normalize(vectors)
    # The projection is an eigendecomposition in float32, which errs by about 1e-6.
    torch.testing.assert_close(ours @ ours.T, theirs @ theirs.T, atol=1e-4, rtol=0)

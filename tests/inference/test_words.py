import numpy as np
import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, open_folder
from tests.support import write
from xlm.inference.words import in_windows, split_words


@pytest.mark.parametrize(
    "name", ["bpe", "unigram", "word", "char", "llama", "bert", "roberta", "xlm-roberta"]
)
def test_the_words_pieces_are_the_sentences(published, name):
    is_ours = name in ("bpe", "unigram", "word", "char")
    tokenizer = (
        xlm.Tokenizer.learn(TEXT, kind=name, size=400)
        if is_ours
        else xlm.load(published(name)).tokenizer
    )
    found = split_words(tokenizer, [text.split() for text in TEXT[:20]])
    assert [each.ids for each in found] == list(map(tokenizer.encode, TEXT[:20]))
    assert [len(each.sizes) for each in found] == [len(text.split()) for text in TEXT[:20]]


@pytest.mark.parametrize("room", [1, 2, 7, 16])
def test_each_token_is_read_once_with_context_on_both_sides(models, room):
    rows = torch.arange(10, 110).split([1, 16, 17, 66])
    batch = in_windows(models["masked"].tasks["masked"], rows, "en", room)
    own = batch.targets >= 0
    assert batch.tokens[own].tolist() == list(range(10, 110)) == (batch.targets[own] + 10).tolist()
    assert batch.tokens.size(1) == room + 2
    for window, mine in zip(batch.tokens, own, strict=True):
        for token in window[mine].tolist():
            (row,) = (row.tolist() for row in rows if token in row)
            assert {t for t in row if abs(t - token) <= room // 4} <= {*window.tolist()}


def test_a_words_vector_is_the_mean_of_its_pieces_in_transformers(published, cli):
    (theirs, tokenizer), words = open_folder(published("bert")), TEXT[1].split()
    encoded = tokenizer(words, is_split_into_words=True)
    states = theirs(torch.tensor([encoded.input_ids]), output_hidden_states=True).hidden_states[1][
        0
    ]
    places = [[n == word for n in encoded.word_ids()] for word in range(len(words))]
    expected = torch.stack([states[each].mean(0) for each in places]).detach().numpy()
    long = ["dog"] * 700
    path = write("a.txt", f"\u200b a\n\n{TEXT[1]}\n{' '.join(long)}\n")
    flags = "embed", published("bert"), "--input", path, "--words", "--layer", 1, "--output"
    assert cli(*flags, "a.npz")[0] == 0
    saved = np.load("a.npz")
    assert saved["words"].tolist() == ["\u200b", "a", *words, *long]
    assert saved["lines"].tolist() == [0, 0] + [2] * len(words) + [3] * 700
    np.testing.assert_allclose(saved["vectors"][saved["lines"] == 2], expected, atol=1e-5)
    blank, found = xlm.load(published("bert")).embed(["", TEXT[1]], words=True, layer=1)
    assert blank.shape == (0, 16)
    np.testing.assert_allclose(found, expected, atol=1e-5)

    assert cli(*flags, "b.npz", "--center")[0] == 0
    centred = saved["vectors"] - saved["vectors"].mean(0)
    np.testing.assert_allclose(np.load("b.npz")["vectors"], centred, atol=1e-4)
    assert "must end in .npz" in cli(*flags, "a.npy")[2]

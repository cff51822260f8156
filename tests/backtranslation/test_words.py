import pytest
import torch

import xlm
from xlm.backtranslation.words import Words


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_words_are_found_with_any_vocabulary(kind):
    text = "the sleepiest dog barks"
    expected = text.split()
    if kind != "word":  # which splits at spaces alone
        text += ", 我们"
        expected.append(",")
    tokenizer = xlm.Tokenizer.learn([text, "a the dog"] * 3, kind=kind, size=300)
    ids = tokenizer.encode(text)
    (words,) = Words(tokenizer).split(torch.tensor([[*ids, tokenizer.pad_id]]))
    assert [tokenizer.decode(word).strip() for word in words[:5]] == expected
    assert sum(words, ()) == tuple(ids)


def test_noise_moves_drops_and_masks_whole_words(tokenizer):
    text = "Qab Qcd Qef Qgh Qij Qkl Qmn Qop"  # each of several tokens
    words = text.split()
    tokens = torch.tensor([tokenizer.encode(text) + [tokenizer.pad_id] * 3] * 500)
    noisy = Words(tokenizer).noised(tokens, torch.Generator().manual_seed(0))

    kept_words = []
    moves = set()
    for row in noisy:
        row_words = tokenizer.decode(row).split()
        kept_words += row_words
        if len(row_words) == len(words):  # a lost word would shift the others
            for place, word in enumerate(row_words):
                moves.add(abs(place - words.index(word)))
    assert set(kept_words) == set(words)
    assert moves == {0, 1, 2}
    # Over 4,000 words, these bounds are four standard deviations or more.
    assert len(kept_words) / (len(tokens) * len(words)) == pytest.approx(0.8, abs=0.03)
    masked_share = (noisy == tokenizer.mask_id).sum() / (tokens != tokenizer.pad_id).sum()
    assert masked_share == pytest.approx(0.1, abs=0.02)

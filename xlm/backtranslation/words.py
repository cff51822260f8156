"""Words in rows of token ids, and the noise that denoising undoes."""

from collections.abc import Sequence

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.data.languages import UNSPACED
from xlm.text.tokenizer import Tokenizer, normalise

Word = tuple[int, ...]  # its token ids

# A letter of a script that has spaces between words. A lone byte of one decodes to U+FFFD.
_LETTER = rf"(?!{UNSPACED})[\w\ufffd]"
_WRITTEN_WORD = regex.compile(f"{UNSPACED}|(?:{_LETTER})+")
_BEGINS_UNSPACED = regex.compile(f"^{UNSPACED}")
_BEGINS_WITH_LETTER = regex.compile(f"^{_LETTER}")
# A token that is only a space belongs to the word after it.
_LEAVES_WORD_OPEN = regex.compile(f"{_LETTER}$|^ $")

# The noise is that of XLM (Lample and Conneau, 2019).
_SHUFFLE_DISTANCE = 3  # a word moves by fewer places than this
_DROPPED_SHARE = 0.1
_MASKED_SHARE = 0.1


def written_words(text: str) -> list[str]:
    """Return a text's words, without punctuation. Each character of Chinese is one."""
    return _WRITTEN_WORD.findall(text)


class Words:
    """Groups tokens into words. Each punctuation mark, and each token of Chinese, is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Alone, a token would be decoded without its space, so each is decoded after a word.
        self._first_word = tokenizer.encode("a")
        first_word_length = len(tokenizer.decode(self._first_word))
        may_continue_word = []
        leaves_word_open = []
        for token in range(len(tokenizer)):
            text = tokenizer.decode([*self._first_word, token])[first_word_length:]
            may_continue_word.append(bool(_BEGINS_WITH_LETTER.search(text)))
            leaves_word_open.append(bool(_LEAVES_WORD_OPEN.search(text)))
        # Both are indexed by token id.
        self._may_continue_word = torch.tensor(may_continue_word)
        self._leaves_word_open = torch.tensor(leaves_word_open)

    def within_sentence(self, texts: Sequence[str]) -> list[Word]:
        """Return the ids that each text has within a sentence: after a space, if it needs one."""
        after_word = self.at_line_start([f"a {text}" for text in texts])
        words = [ids[len(self._first_word) :] for ids in after_word]
        unspaced = [index for index, text in enumerate(texts) if _BEGINS_UNSPACED.search(text)]
        encoded = self._encode([texts[index] for index in unspaced], continued=True)
        for index, word in zip(unspaced, encoded, strict=True):
            words[index] = word
        return words

    def at_line_start(self, texts: Sequence[str]) -> list[Word]:
        return self._encode(texts, continued=False)

    def _encode(self, texts: Sequence[str], continued: bool) -> list[Word]:
        """Encode all in one call, since a call costs far more than a word does."""
        if not texts:
            return []
        encoded = self.tokenizer.splitter.encode([normalise(text) for text in texts], continued)
        return [tuple(ids) for ids in encoded]

    def starts(self, tokens: Tensor) -> Tensor:
        """Return which of `tokens` [..., time] begin a word."""
        follows_open_word = F.pad(self._leaves_word_open[tokens][..., :-1], (1, 0))
        return ~(follows_open_word & self._may_continue_word[tokens])

    def split(self, tokens: Tensor) -> list[list[Word]]:
        """Return the words of each padded row."""
        pad_id = self.tokenizer.pad_id
        rows = []
        for ids, starts in zip(tokens.tolist(), self.starts(tokens).tolist(), strict=True):
            words: list[Word] = []
            for token, is_start in zip(ids, starts, strict=True):
                if token == pad_id:
                    break
                if is_start:
                    words.append((token,))
                else:
                    words[-1] += (token,)
            rows.append(words)
        return rows

    def noised(self, tokens: Tensor, rng: torch.Generator | None) -> Tensor:
        """Shuffle words locally, and drop and mask some. A dropped token becomes padding."""
        pad_id = self.tokenizer.pad_id
        word_indices = self.starts(tokens).cumsum(1) - 1  # [rows, time]
        # Each word draws two numbers from 0 to 1, which all its tokens share.
        word_shifts, word_draws = torch.rand(2, *tokens.shape, generator=rng)
        shifts = word_shifts.gather(1, word_indices)
        draws = word_draws.gather(1, word_indices)

        # The highest draws mask and the lowest drop, so that no word is hit by both.
        is_masked = (draws > 1 - _MASKED_SHARE) & (tokens != pad_id)
        noisy = tokens.masked_fill(is_masked, self.tokenizer.mask_id)
        noisy = noisy.masked_fill(draws < _DROPPED_SHARE, pad_id)
        # The sort is stable, so a word's tokens keep their order.
        order = (word_indices + _SHUFFLE_DISTANCE * shifts).argsort(dim=1, stable=True)
        return noisy.gather(1, order)

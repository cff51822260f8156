"""Words in rows of token ids, and the noise that denoising undoes."""

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.data.languages import UNSPACED
from xlm.text.tokenizer import Tokenizer

Word = tuple[int, ...]

_LETTER = rf"(?!{UNSPACED})[\w\ufffd]"  # a lone byte decodes to U+FFFD
# XLM's noise: how far a word may move, and the shares of words that are dropped and masked.
_SHUFFLE, _DROPPED, _MASKED = 3, 0.1, 0.1


def written_words(text: str) -> list[str]:
    """Return a text's words, without punctuation. Each character of Chinese is one."""
    return regex.findall(f"{UNSPACED}|(?:{_LETTER})+", text)


class Words:
    """Groups tokens into words. Each punctuation mark, and each token of Chinese, is one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        before = tokenizer.encode("a")  # alone, a token would be decoded without its space
        skip = len(tokenizer.decode(before))
        texts = [tokenizer.decode([*before, token])[skip:] for token in range(len(tokenizer))]
        self._continues, self._is_open = (
            torch.tensor([bool(regex.search(pattern, text)) for text in texts])
            for pattern in (f"^{_LETTER}", f"{_LETTER}$|^ $")
        )

    def encode(self, text: str) -> Word:
        """Return the ids that `text` has within a sentence: after a space, if it needs one."""
        if regex.match(UNSPACED, text):
            return tuple(self.tokenizer.encode(text, continued=True))
        return tuple(self.tokenizer.encode(f"a {text}")[len(self.tokenizer.encode("a")) :])

    def starts(self, tokens: Tensor) -> Tensor:
        """Return which of `tokens` [..., time] begin a word."""
        return ~(self._continues[tokens] & F.pad(self._is_open[tokens][..., :-1], (1, 0)))

    def split(self, tokens: Tensor) -> list[list[Word]]:
        """Return the words of each padded row."""
        rows, pad_id = [], self.tokenizer.pad_id
        for ids, starts in zip(tokens.tolist(), self.starts(tokens).tolist(), strict=True):
            words: list[Word] = []
            for token, is_start in zip(ids, starts, strict=True):
                if token == pad_id:
                    break
                words.append((token,) if is_start else (*words.pop(), token))
            rows.append(words)
        return rows

    def noised(self, tokens: Tensor, rng: torch.Generator | None) -> Tensor:
        """Shuffle words locally, and drop and mask some. A dropped token becomes padding."""
        pad_id, word = self.tokenizer.pad_id, self.starts(tokens).cumsum(1) - 1
        moves, draws = (each.gather(1, word) for each in torch.rand(2, *word.shape, generator=rng))
        is_masked = (draws > 1 - _MASKED) & (tokens != pad_id)
        noisy = tokens.masked_fill(is_masked, self.tokenizer.mask_id)
        noisy = noisy.masked_fill(draws < _DROPPED, pad_id)
        return noisy.gather(1, (word + _SHUFFLE * moves).argsort(dim=1, stable=True))

"""Extending and trimming a trained model's vocabulary, and remapping its embedding matrix."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xlm.finetune.editors import Editor, editor_for, learn_merges
from xlm.text.splitters import SPACE_MARK
from xlm.text.tokenizer import Tokenizer

_MOST_WORDS = 200_000  # merges are learnt from this many of the most frequent words
_LONGEST_RUN = 50  # pieces; keeps merging quick in scripts that have no spaces


@dataclass(frozen=True)
class Reshaped:
    tokenizer: Tokenizer
    spellings: list[list[int]]  # for each token, its ids in the original vocabulary

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Reshaped":
        return cls(tokenizer, [[i] for i in range(len(tokenizer))])


def without_accents(tokenizer: Tokenizer) -> Tokenizer:
    editor = editor_for(tokenizer.splitter)
    editor.strip_accents()
    return Tokenizer(editor.result(), tokenizer.added)


def extended(tokenizer: Tokenizer, sample: Sequence[str], count: int) -> Reshaped:
    """Add up to `count` tokens: missing characters, then BPE merges learnt on `sample`.

    Merging what the old vocabulary gives, rather than learning a second one, makes every new
    piece reachable and leaves the old boundaries where they were.
    """
    words = dict(Counter(w for text in sample for w in text.split()).most_common(_MOST_WORDS))
    editor = editor_for(tokenizer.splitter)
    for name in tokenizer.added:  # they follow the splitter's tokens, and must keep their ids
        editor.add_control(name)
    spellings = Reshaped.of(tokenizer).spellings
    by_token = dict(zip(tokenizer.tokens, spellings, strict=True))
    size = len(spellings) + count

    symbols: Counter[str] = Counter()
    for word, occurrences in words.items():
        for symbol in editor.symbols(word):
            symbols[symbol] += occurrences
    missing = [s for s, n in symbols.most_common() if s not in by_token and n > 1]
    for symbol in missing[:count]:
        editor.add(symbol)
        in_bytes = tokenizer.splitter.byte_ids
        by_token[symbol] = (
            [in_bytes[b] for b in symbol.encode()] if in_bytes else [tokenizer.unk_id]
        )
        spellings.append(by_token[symbol])

    if editor.joins_pieces:
        runs = _runs(Tokenizer(editor.result()), words, editor)
        for left, right in learn_merges(runs, editor.joined):
            if len(spellings) == size:
                break
            if (piece := editor.joined(left, right)) not in by_token:
                editor.add(piece, (left, right))
                by_token[piece] = by_token[left] + by_token[right]
                spellings.append(by_token[piece])
    return Reshaped(Tokenizer(editor.result(), tokenizer.added), spellings)


def _runs(tokenizer: Tokenizer, words: dict[str, int], editor: Editor) -> Counter[tuple[str, ...]]:
    """Count the sequences of pieces within which merges are allowed."""
    barriers = {*tokenizer.splitter.byte_ids, *tokenizer.controls.values()}
    runs: Counter[tuple[str, ...]] = Counter()

    def is_lettered(token_id: int) -> bool:
        last = tokenizer.tokens[token_id][-1]
        is_letter = last == SPACE_MARK or unicodedata.category(last)[0] in "LM"
        return token_id not in barriers and (is_letter or editor.spells_bytes)

    for word, count in words.items():
        for part in tokenizer.splitter.encode_parts(" " + word):
            for lettered, ids in itertools.groupby(part, is_lettered):
                for run in _cut([tokenizer.tokens[i] for i in ids]) if lettered else ():
                    runs[run] += count
    return runs


def _cut(pieces: list[str]) -> Iterator[tuple[str, ...]]:
    return (tuple(pieces[n : n + _LONGEST_RUN]) for n in range(0, len(pieces), _LONGEST_RUN))


def spelt_alike(tokenizer: Tokenizer, used: Collection[int]) -> set[int]:
    """Return the ids of all tokens that the characters of the `used` ones spell, in any case."""
    characters = "".join(tokenizer.tokens[i] for i in used)
    alphabet = {*characters, *characters.swapcase()}
    return {i for i, token in enumerate(tokenizer.tokens) if alphabet.issuperset(token)}


def trimmed(reshaped: Reshaped, used: Iterable[int]) -> Reshaped:
    """Keep only the `used` ids and those they depend on. Their text tokenizes as before."""
    old = reshaped.tokenizer
    editor = editor_for(old.splitter)
    editor.keep({old.tokens[i] for i in (*used, *old.controls.values())})
    new = Tokenizer(editor.result(), old.added)
    by_token = dict(zip(old.tokens, reshaped.spellings, strict=True))
    unknown = reshaped.spellings[old.unk_id]
    return Reshaped(new, [by_token.get(token, unknown) for token in new.tokens])


def respelt(embed: Tensor, spellings: Sequence[Sequence[int]], size: int) -> Tensor:
    """Return an embedding matrix of `size` rows, each the mean of the old rows in its spelling.

    Rows beyond `spellings` get the mean of all rows. As an output row, that has the mean logit,
    and so takes almost no probability from the trained tokens.
    """
    rows = torch.empty(size, *embed.shape[1:])
    rows[: len(spellings)] = embed[torch.tensor([spelling[0] for spelling in spellings])]
    for index, spelling in enumerate(spellings):
        if len(spelling) > 1:
            rows[index] = embed[list(spelling)].mean(0, dtype=rows.dtype)
    if size > len(spellings):
        rows[len(spellings) :] = embed.mean(0, dtype=rows.dtype)
    return rows


def resized(embed: Tensor, size: int) -> Tensor:
    return embed[:size] if size <= len(embed) else respelt(embed, [*zip(range(len(embed)))], size)

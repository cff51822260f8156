"""Extending and trimming a trained model's vocabulary, and remapping its embedding matrix."""

import itertools
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from xlm.finetune.editors import Editor, editor_for
from xlm.finetune.merges import learn_merges
from xlm.text.splitters import SPACE_MARK
from xlm.text.tokenizer import Tokenizer

_MAX_WORDS = 200_000  # merges are learnt from the most frequent words, to bound time and memory
_MAX_RUN_LENGTH = 50  # pieces; keeps merging quick in scripts that have no spaces


@dataclass(frozen=True)
class Reshaped:
    """A changed vocabulary, and how to make its embeddings from those of the original one."""

    tokenizer: Tokenizer
    spellings: list[list[int]]  # for each token, its ids in the original vocabulary

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Reshaped":
        """Return the original vocabulary, unchanged: each token is spelt as itself."""
        return cls(tokenizer, [[token_id] for token_id in range(len(tokenizer))])


def without_accents(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer with the same tokens, which drops a text's accents before splitting."""
    editor = editor_for(tokenizer.splitter)
    editor.strip_accents()
    return Tokenizer(editor.result(), tokenizer.added)


def extended(tokenizer: Tokenizer, sample: Sequence[str], count: int) -> Reshaped:
    """Add up to `count` tokens: missing characters, then BPE merges learnt on `sample`.

    Merging what the old vocabulary gives, rather than learning a second one, makes every new
    piece reachable and leaves the old boundaries where they were.
    """
    word_counts = _most_frequent_words(sample)
    editor = editor_for(tokenizer.splitter)
    # These follow the splitter's tokens, and must keep their ids when more tokens follow them.
    for name in tokenizer.added:
        editor.add_control(name)
    spellings = Reshaped.of(tokenizer).spellings
    spelling_of = dict(zip(tokenizer.tokens, spellings, strict=True))
    final_size = len(tokenizer) + count

    for symbol in _missing_symbols(editor, word_counts, spelling_of)[:count]:
        editor.add(symbol)
        spelling_of[symbol] = _fallback_spelling(tokenizer, symbol)
        spellings.append(spelling_of[symbol])

    if editor.joins_pieces:
        runs = _count_runs(editor, word_counts)
        for left, right in learn_merges(runs, editor.joined):
            if len(spellings) == final_size:
                break
            piece = editor.joined(left, right)
            if piece not in spelling_of:
                editor.add(piece, parts=(left, right))
                spelling_of[piece] = spelling_of[left] + spelling_of[right]
                spellings.append(spelling_of[piece])
    return Reshaped(Tokenizer(editor.result(), tokenizer.added), spellings)


def _most_frequent_words(sample: Sequence[str]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for text in sample:
        counts.update(text.split())
    return dict(counts.most_common(_MAX_WORDS))


def _missing_symbols(
    editor: Editor, word_counts: dict[str, int], known: Collection[str]
) -> list[str]:
    """Return the symbols that recur in the words but are not `known`, the most frequent first."""
    counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for symbol in editor.symbols(word):
            counts[symbol] += count
    return [symbol for symbol, count in counts.most_common() if count > 1 and symbol not in known]


def _fallback_spelling(tokenizer: Tokenizer, symbol: str) -> list[int]:
    """Return the ids that a symbol had so far, without a token of its own."""
    byte_ids = tokenizer.splitter.byte_ids
    if not byte_ids:
        return [tokenizer.unk_id]
    return [byte_ids[byte] for byte in symbol.encode()]


def _count_runs(editor: Editor, word_counts: dict[str, int]) -> Counter[tuple[str, ...]]:
    """Count the sequences of pieces within which merges are allowed: those made of letters."""
    tokenizer = Tokenizer(editor.result())
    never_merged = {*tokenizer.splitter.byte_ids, *tokenizer.controls.values()}

    def may_merge(token_id: int) -> bool:
        if token_id in never_merged:
            return False
        # Letters cannot be told among bytes, but such a tokenizer splits off punctuation itself.
        if editor.spells_bytes:
            return True
        last = tokenizer.tokens[token_id][-1]
        return last == SPACE_MARK or unicodedata.category(last)[0] in "LM"  # a letter or a mark

    runs: Counter[tuple[str, ...]] = Counter()
    for word, count in word_counts.items():
        for pre_token in tokenizer.splitter.encode_parts(" " + word):
            for is_mergeable, ids in itertools.groupby(pre_token, may_merge):
                if is_mergeable:
                    for run in _cut_into_runs([tokenizer.tokens[i] for i in ids]):
                        runs[run] += count
    return runs


def _cut_into_runs(pieces: list[str]) -> Iterator[tuple[str, ...]]:
    for start in range(0, len(pieces), _MAX_RUN_LENGTH):
        yield tuple(pieces[start : start + _MAX_RUN_LENGTH])


def spelt_alike(tokenizer: Tokenizer, used: Collection[int]) -> set[int]:
    """Return the ids of all tokens that the characters of the `used` ones spell, in any case."""
    characters = "".join(tokenizer.tokens[i] for i in used)
    # A small text lacks some common characters by chance, such as z, 7 or WordPiece's #.
    characters += string.digits + string.punctuation
    if not set(characters).isdisjoint(string.ascii_lowercase):
        characters += string.ascii_lowercase
    alphabet = set(characters + characters.swapcase())
    return {i for i, token in enumerate(tokenizer.tokens) if alphabet.issuperset(token)}


def trimmed(reshaped: Reshaped, used: Iterable[int]) -> Reshaped:
    """Keep only the `used` ids and those they depend on. Their text tokenizes as before."""
    old = reshaped.tokenizer
    editor = editor_for(old.splitter)
    kept_ids = [*used, *old.controls.values()]
    editor.keep({old.tokens[i] for i in kept_ids})
    new = Tokenizer(editor.result(), old.added)

    # Trimming can add byte tokens. They stand for unknown text, so they start as <unk>.
    spelling_of = dict(zip(old.tokens, reshaped.spellings, strict=True))
    unk_spelling = reshaped.spellings[old.unk_id]
    return Reshaped(new, [spelling_of.get(token, unk_spelling) for token in new.tokens])


def respelt(embed: Tensor, spellings: Sequence[Sequence[int]], size: int) -> Tensor:
    """Return an embedding matrix of `size` rows, each the mean of the old rows in its spelling.

    Rows beyond `spellings` get the mean of all rows. As an output row, that has the mean logit,
    and so takes almost no probability from the trained tokens.
    """
    rows = torch.empty(size, *embed.shape[1:])
    # Nearly all tokens are spelt with one id, so copy every first row at once and then correct.
    first_ids = torch.tensor([spelling[0] for spelling in spellings])
    rows[: len(spellings)] = embed[first_ids]
    for token_id, spelling in enumerate(spellings):
        if len(spelling) > 1:
            rows[token_id] = embed[list(spelling)].mean(0, dtype=rows.dtype)
    if size > len(spellings):
        rows[len(spellings) :] = embed.mean(0, dtype=rows.dtype)
    return rows


def resized(embed: Tensor, size: int) -> Tensor:
    """Return the first `size` rows of an embedding matrix. Any new row is the mean row."""
    if size <= len(embed):
        return embed[:size]
    unchanged = [[row] for row in range(len(embed))]
    return respelt(embed, unchanged, size)

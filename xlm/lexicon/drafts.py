"""Drafting sentences for the decoder: the tokens that each of their words may become."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xlm.decoding.pointer import Choice, Draft, DraftWord
from xlm.decoding.prompts import Prompt
from xlm.lexicon.counts import LEFT_OUT, Weights
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import Word, capitalised, folded, is_opener, is_punctuation
from xlm.text.tokenizer import Tokenizer, normalise

_MOST_CHOICES = 8
_LEAST_PROBABILITY = 0.01
# A short word is in many sentences, and so is often linked by chance. A translation's probability
# is multiplied by its length to this power.
_LENGTH_POWER = 0.75
_OPENING_WORDS = 4  # The translation may begin with one of this many first words.
# What is added to the log-odds of the lexicon's weight, where the network is known to be weak:
_RARITY_TRUST = 1.5  # for a word that was never seen,
_HALF_RARE = 3  # and half of that for one that was seen this often;
_LENGTH_TRUST = 2.0  # for a sentence that is e times longer or shorter than the usual ones;
_TERM_TRUST = 2.0  # for a number, or a glossary's term.


class _TextWord(NamedTuple):
    """A `DraftWord` whose choices are still text."""

    within: Weights
    opening: Weights
    need: float
    swap: float
    trust: float


def drafts(lexicon: Lexicon, tokenizer: Tokenizer, prompts: Sequence[Prompt]) -> list[Draft]:
    """Draft each prompt's source. Special tokens among its ids are ignored."""
    sentences = []
    texts = tokenizer.decode_rows(prompt.ids for prompt in prompts)
    for text, prompt in zip(texts, prompts, strict=True):
        sentences.append(_draft(lexicon, lexicon.split(text), prompt.terms))
    within: set[str] = set()
    opening: set[str] = set()
    for words in sentences:
        for word in words:
            within.update(word.within)
            opening.update(word.opening)
    ids_within = _encoded(tokenizer, within, continued=True)
    ids_opening = _encoded(tokenizer, opening, continued=False)

    results: list[Draft] = []
    for words in sentences:
        draft = []
        for word in words:
            choices = _choices(word.within, ids_within, opens=False)
            need = word.need if choices else 0.0
            choices += _choices(word.opening, ids_opening, opens=True)
            draft.append(DraftWord(choices, need, word.swap, word.trust))
        results.append(draft)
    return results


def _encoded(tokenizer: Tokenizer, texts: Iterable[str], continued: bool) -> dict[str, list[int]]:
    """Return the ids of the texts that the vocabulary can write. One call is far quicker."""
    texts = list(texts)
    if not texts:
        return {}
    encoded = tokenizer.splitter.encode([normalise(text) for text in texts], continued)
    pairs = zip(texts, encoded, strict=True)
    return {text: ids for text, ids in pairs if ids and tokenizer.unk_id not in ids}


def _choices(texts: Weights, ids: dict[str, list[int]], opens: bool) -> list[Choice]:
    return [Choice(ids[text], texts[text], opens) for text in texts if text in ids]


def _draft(
    lexicon: Lexicon, words: Sequence[Word], terms: Sequence[tuple[str, str]]
) -> list[_TextWord]:
    if not words:
        return []
    shortest, longest = lexicon.counts.usual_lengths
    oddness = math.log(max(1, shortest / len(words), len(words) / longest))
    first_word = next((word for word in words if not word.is_punctuation), words[0])

    draft: list[_TextWord] = []
    opener = None
    fixed = _fixed_translations(lexicon, words, terms)
    for position, word in enumerate(words):
        if position in fixed:
            if fixed[position]:
                within = _likely({fixed[position]: 1.0}, opener)
                with_capital = fixed[position].islower() and lexicon.wants_capital(first_word)
                opening = _at_line_start(within, with_capital)
                trust = _TERM_TRUST + _LENGTH_TRUST * oddness
                draft.append(_TextWord(within, opening, need=1.0, swap=0.0, trust=trust))
                opener = None
            continue

        translations = lexicon.translations(words, position)
        # The two are drafted as one, so that the word has a space unless the mark is written.
        if is_opener(words, position):
            opener = _likeliest_mark(translations, word)
            continue
        need = 1 - translations.pop(LEFT_OUT, 0)
        within = _likely(translations, opener)
        opener = None

        opening = {}
        if len(draft) < _OPENING_WORDS:
            opening = _at_line_start(within, lexicon.wants_capital(first_word))
        # The first word may be moved, and then has no capital. A later sentence's seldom is.
        if draft and word.is_initial and lexicon.wants_capital(word):
            within = _capitalised(within)

        swap = 0.0
        if position + 1 < len(words):
            swap = lexicon.swap_probability(word, words[position + 1])
        rarity = _HALF_RARE / (_HALF_RARE + lexicon.counts.occurrences.get(word.key, 0))
        trust = _RARITY_TRUST * rarity + _LENGTH_TRUST * oddness
        draft.append(_TextWord(within, opening, need, swap, trust))
    return draft


def _fixed_translations(
    lexicon: Lexicon, words: Sequence[Word], terms: Sequence[tuple[str, str]]
) -> dict[int, str]:
    """Return, by position, each term's translation for its first word, and none for its others."""
    texts = [folded(word.text) for word in words] if terms else []
    space = " " if lexicon.counts.is_spaced else ""
    fixed: dict[int, str] = {}
    for source, translation in sorted(terms, key=lambda term: -len(term[0])):
        term = [folded(word.text) for word in lexicon.split(source)]
        for start in range(len(texts)):
            places = range(start, start + len(term))
            if term and texts[start : places.stop] == term and fixed.keys().isdisjoint(places):
                fixed |= dict.fromkeys(places, LEFT_OUT)
                fixed[start] = space + translation
    return fixed


def _likeliest_mark(translations: Weights, mark: Word) -> str:
    text = max(translations, key=translations.__getitem__)
    if text == LEFT_OUT:
        return " "
    if not is_punctuation(text.strip()):
        return mark.key
    return " " + text.lstrip() if mark.is_spaced else text


def _likely(translations: Weights, opener: str | None) -> Weights:
    """Return the likeliest translations, with probabilities that add up to 1."""
    weights = {}
    for text, probability in translations.items():
        if probability >= _LEAST_PROBABILITY:
            written = text if opener is None else opener + text.lstrip()
            weights[written] = probability * len(text) ** _LENGTH_POWER
    kept = sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_CHOICES]
    total = sum(weights[text] for text in kept)
    return {text: weights[text] / total for text in kept}


def _at_line_start(texts: Weights, with_capital: bool) -> Weights:
    if with_capital:
        texts = _capitalised(texts)
    return {text.lstrip(): probability for text, probability in texts.items()}


def _capitalised(texts: Weights) -> Weights:
    capitals: Weights = {}
    for text, probability in texts.items():
        capital = capitalised(text)
        capitals[capital] = capitals.get(capital, 0) + probability
    return capitals

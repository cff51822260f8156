"""The forms that a model knows: its characters, its kinds of quotes and dashes, and its capitals.

All of it is read from the counts of the training text's tokens, which every checkpoint has.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import capitalised, folded
from xlm.text.tokenizer import Tokenizer

_VARIANTS = ("'’‘ʼ´`ʻꞌ′", '"“”„«»″', "-‐‑–—−")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_ENDS_A_LINE = 0.9  # sentence ends; with fewer, a model has seen lines without one
_PARAGRAPH_ENDS = 1.75  # A model whose lines had this many was trained on paragraphs.
_FAR_COMMONER = 50  # times; a variant that is this much rarer than another is as good as unseen
_LOWER_CASED = 0.001  # Text with no more capitals than this for each small letter was lower-cased.
_CAPITALS_A_LINE = 0.9  # With this many, sentences begin with one.
_LONGEST_ACRONYM = 3  # letters; a longer word in capitals that the model knows is being stressed
_LONG_WORD = 4  # letters; a headline capitalises such words, and not always the shorter ones
_FEWEST_IN_HEADLINE = 3
_REMEMBERED_WORDS = 2**14


class KnownForms:
    """What a model has seen of one language."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        counts: Sequence[int],
        lexicon: Lexicon | None = None,
        is_pretrained: bool = False,
    ) -> None:
        """A model that `is_pretrained` has read more than the text of these token `counts`."""
        self._tokenizer = tokenizer
        self._counts = counts
        self._lexicon = lexicon
        self._is_pretrained = is_pretrained
        self._fallback_ids = set(tokenizer.fallback_ids)
        self._total = sum(counts) + len(counts)
        lines = max(1, counts[tokenizer.eos_id])
        self.tokens_a_line = sum(counts) / lines

        seen = [token for token, count in enumerate(counts) if count]
        self.texts = dict(zip(seen, tokenizer.decode_rows([i] for i in seen), strict=True))
        self._characters: Counter[str] = Counter()
        for token, text in self.texts.items():
            for character in text:
                self._characters[character] += counts[token]
        ends = [token for token, text in self.texts.items() if _SENTENCE_END.search(text)]
        sentences_a_line = sum(counts[token] for token in ends) / lines
        self.reads_paragraphs = sentences_a_line >= _PARAGRAPH_ENDS
        self.full_stop = ""  # only if nearly every line is one sentence that ends with a mark
        if sentences_a_line >= _ENDS_A_LINE and not self.reads_paragraphs:
            marks = filter(_SENTENCE_END.match, self._characters)
            self.full_stop = max(marks, key=self._characters.__getitem__)
        capitals = sum(n for letter, n in self._characters.items() if letter.isupper())
        small_letters = sum(n for letter, n in self._characters.items() if letter.islower())
        self.is_lower_cased = capitals < _LOWER_CASED * small_letters and not is_pretrained
        self._capitalises = capitals >= _CAPITALS_A_LINE * lines

        self._known_character = lru_cache(_REMEMBERED_WORDS)(self._find_known_character)
        self._knows_token = lru_cache(None)(self._find_knows_token)
        self.usual = lru_cache(_REMEMBERED_WORDS)(self._find_usual)

    # Characters

    def knows(self, text: str) -> bool:
        """Whether the model has seen all the characters of a text, and can encode it."""
        return all(map(self._knows_token, self._tokenizer.encode(text)))

    def _find_knows_token(self, token: int) -> bool:
        if token == self._tokenizer.unk_id:
            return False
        if self._counts[token]:
            return True
        if token in self._fallback_ids:
            return False
        # A letter may have been seen only within longer tokens.
        text = self._tokenizer.decode([token]).strip()
        return self._is_pretrained or all(character in self._characters for character in text)

    def in_known_characters(self, text: str) -> str:
        """Replace typographic variants by those of the training text."""
        return "".join(map(self._known_character, text))

    def _find_known_character(self, character: str) -> str:
        for variants in _VARIANTS:
            if character in variants:
                commonest = max(variants, key=self._characters.__getitem__)
                is_rare = _FAR_COMMONER * self._characters[character] < self._characters[commonest]
                return commonest if is_rare else character
        if character in self._characters or character.isascii():
            return character
        if character.isspace():
            return " "
        if self.knows(character):
            return character
        if unicodedata.category(character) == "Cf":  # a soft hyphen, or a mark of direction
            return ""
        plain = unicodedata.normalize("NFKC", character)  # of a ligature, a wide letter or …
        # That would turn x² into x2, and ½ into three characters.
        changes_meaning = unicodedata.category(character) == "No"
        return plain if not changes_meaning and self.knows(plain) else character

    # Capitals

    def truecased(self, words: Sequence[str]) -> list[str]:
        """Return a sentence's words in the case that the training text would have had them in."""
        if self.is_lower_cased:
            return [word.lower() for word in words]
        text = "".join(words)
        if text.isupper() or self._is_headline(words):
            forms = [self.usual(word) for word in words]
            if self._capitalises:
                forms[0] = capitalised(forms[0])
            return forms
        if text.islower() and self._capitalises:
            return [self.usual(word) if self._is_word(word) else word for word in words]

        forms = []
        for position, word in enumerate(words):
            if self._is_stressed(words, position):
                form = self.usual(word)
                forms.append(capitalised(form) if self._capitalises and not position else form)
            elif not word.islower() and not self.knows(word) and self._is_word(word):
                forms.append(self.usual(word))  # A small corpus lacks some capitals altogether.
            else:
                forms.append(word)
        return forms

    def _is_headline(self, words: Sequence[str]) -> bool:
        """Whether Even Its Common Words Have Capitals."""
        long_words = [word for word in words if len(word) >= _LONG_WORD]
        judged = long_words if len(long_words) >= _FEWEST_IN_HEADLINE else words
        if any(word.islower() for word in judged):
            return False
        common = [word for word in words[1:] if word.istitle() and self._is_word(word)]
        return sum(self.usual(word).islower() for word in common) >= _FEWEST_IN_HEADLINE - 1

    def _is_stressed(self, words: Sequence[str], position: int) -> bool:
        word = words[position]
        if len(word) < 2 or not word.isupper() or not self._is_word(word):
            return False
        around = words[max(0, position - 1) : position + 2]
        in_capitals = [other for other in around if other.isupper() and len(other) > 1]
        return len(word) > _LONGEST_ACRONYM or len(in_capitals) > 1 or self.usual(word).istitle()

    def _is_word(self, word: str) -> bool:
        """Whether the training text has it, in any case."""
        if self._lexicon:
            return folded(word) in self._lexicon.counts.occurrences
        ids = self._tokenizer.encode(self.usual(word))
        return len(ids) == 1 and self._counts[ids[0]] > 0

    def _find_usual(self, word: str) -> str:
        """Return a word as it is mostly written within a sentence."""
        lower = word.replace("İ", "i").lower()
        if self._lexicon and folded(word) in self._lexicon.counts.occurrences:
            return self._lexicon.counts.forms.get(folded(word), lower)
        if not word.isupper() and not word.islower() and not self._is_likely_word(lower):
            return word  # a name, as far as anyone can tell
        return max((lower, capitalised(lower), word), key=self._log_probability)

    def _is_likely_word(self, word: str) -> bool:
        return len(self._tokenizer.encode(word)) == 1

    def _log_probability(self, word: str) -> float:
        ids = self._tokenizer.encode(word)
        return sum(math.log((self._counts[token] + 1) / self._total) for token in ids)

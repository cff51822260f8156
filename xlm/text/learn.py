"""Tokenizer training: subwords from a sample of text, words and characters from counts."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece

from xlm.errors import OptionError
from xlm.text.splitters import (
    SPACE_MARK,
    SPECIALS,
    Characters,
    Splitter,
    Subwords,
    Words,
    is_tag,
    lower_case,
)

SUBWORD_KINDS = ("bpe", "unigram")
LISTED_KINDS = ("word", "char")  # their vocabulary is just a list of the most frequent tokens

# Whatever its text, a subword vocabulary holds the special tokens, the 256 bytes and the space.
_FIXED_PIECES = len(SPECIALS) + 256 + 1
# sentencepiece always needs a size, and its time grows with that size even on a small text.
_UNLIMITED_SIZE = 1_000_000
_MAX_SIZE = 10_000_000
# Longer lines are cut into parts of this many characters, since sentencepiece would skip them.
_MAX_SENTENCE_LENGTH = 1000
_ALPHABET_SHARE = 0.75  # of the free slots; the rest is left for longer pieces
_RARE_CHARACTER = 1_000_000  # one that occurs less than once in so many is spelt in bytes
_CHARACTERS_WITHOUT_PIECE = f" \t\n\r\0▅{SPACE_MARK}"  # sentencepiece gives these no piece
# Text is Turkic if more of its words than this have an ı. In Turkish, a quarter have one.
_DOTLESS_SHARE = 0.02


def check_size(kind: str, size: int, reserved: int = 0) -> None:
    """Raise if `size` (0 is no limit) is too small, given `reserved` more special tokens."""
    if kind in LISTED_KINDS:
        fixed_tokens = len(SPECIALS)
        contents = "the special tokens"
        alternative = ""
    else:
        fixed_tokens = _FIXED_PIECES
        contents = "the special tokens and the 256 bytes"
        alternative = ", or --tokenizer char"
    smallest = fixed_tokens + reserved + 1
    if 0 < size < smallest:
        raise OptionError(
            f"--vocab-size {size} leaves no room for text beside {contents}. "
            f"Use {smallest} or more{alternative}."
        )


def learn_subwords(sample: Sequence[str], kind: str, size: int, verbatim: bool = False) -> Splitter:
    """Train a lossless sentencepiece model of up to `size` pieces. `verbatim` keeps spacing."""
    size = min(size or _UNLIMITED_SIZE, _MAX_SIZE)
    alphabet = _choose_alphabet(sample, free_slots=size - _FIXED_PIECES)
    model = io.BytesIO()
    # These settings are stored in the model, and so are part of the tokenizer's fingerprint.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_training_sentences(sample, alphabet)),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,  # a small text gives fewer pieces, instead of an error
        # Lose nothing: spell unknown characters in bytes, and change no character or space.
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not verbatim,
        allow_whitespace_only_pieces=verbatim,
        # The special tokens get the names and the order of SPECIALS.
        unk_id=0,
        pad_id=1,
        bos_id=2,
        eos_id=3,
        bos_piece="<bos>",
        eos_piece="<eos>",
        control_symbols=["<sep>", "<mask>"],
        num_threads=4,  # fixed, because unigram's result depends on it
        minloglevel=2,  # errors only
    )
    return Subwords(model.getvalue())


def _choose_alphabet(sample: Sequence[str], free_slots: int) -> list[str]:
    """Return the characters that get a piece of their own, the most frequent first."""
    counts: Counter[str] = Counter()
    for text in sample:
        counts.update(text)
    for character in _CHARACTERS_WITHOUT_PIECE:
        del counts[character]
    alphabet = _most_frequent(
        counts,
        limit=max(1, int(free_slots * _ALPHABET_SHARE)),
        min_count=counts.total() // _RARE_CHARACTER,
    )
    # sentencepiece cannot train on nothing but white space.
    return alphabet or ["a"]


def _training_sentences(sample: Sequence[str], alphabet: Sequence[str]) -> list[str]:
    """Return the stretches of `sample` that are written in `alphabet`.

    sentencepiece insists on covering 98% of the characters that it sees, which a small size cannot
    always do. So it is shown only those that fit, and the others fall back to bytes.
    """
    in_alphabet = re.compile(f"[{re.escape(''.join(alphabet))} ]{{1,{_MAX_SENTENCE_LENGTH}}}")
    sentences = []
    for text in sample:
        for stretch in in_alphabet.findall(text):
            if stretch.strip(" "):
                sentences.append(stretch)
    # This makes sure that the space has a piece, also in a script that is written without it.
    sentences.append(f"{alphabet[0]} {alphabet[0]}")
    return sentences


def learn_listed(
    texts: Iterable[str], kind: str, size: int, min_freq: int = 1, lower: bool = True
) -> Splitter:
    """Build a vocabulary of the most frequent words or characters. A `size` of 0 is no limit."""
    counts: Counter[str] = Counter()
    if kind == "char":
        for text in texts:
            counts.update(text)
        return Characters(_list_tokens(counts, kind, size, min_freq))

    for text in texts:
        counts.update(text.split())
    capitals = _turkic_capitals(counts) if lower else ""
    word_counts: Counter[str] = Counter()
    for written, count in counts.items():
        word = lower_case(written, capitals) if lower else written
        # A word that is spelt like a special token must not become one.
        if word not in SPECIALS and not is_tag(word):
            word_counts[word] += count
    return Words(_list_tokens(word_counts, kind, size, min_freq), lower, capitals)


def _list_tokens(counts: Counter[str], kind: str, size: int, min_freq: int) -> list[str]:
    """Return the special tokens, followed by the most frequent of `counts`."""
    limit = size - len(SPECIALS) if size else None
    tokens = _most_frequent(counts, limit, min_count=min_freq)
    if not tokens:
        raise OptionError(
            f"no {kind} occurs {min_freq} times or more, so the vocabulary would be empty. "
            "Lower --min-freq, or add text."
        )
    return [*SPECIALS, *tokens]


def _turkic_capitals(word_counts: Counter[str]) -> str:
    """Return those of İ and I that this text lower-cases as Turkish does, to i and to ı."""
    if not any("ı" in word or "İ" in word for word in word_counts):
        return ""

    # İ is always i, but I is i in English text that merely names İzmir. So each word with an I
    # votes for the lower-case spelling in which it also occurs.
    dotless_votes = 0
    dotted_votes = 0
    for word in word_counts:
        if "I" not in word:
            continue
        if lower_case(word, "İI") in word_counts:
            dotless_votes += 1
        if lower_case(word, "İ") in word_counts:
            dotted_votes += 1

    if dotless_votes != dotted_votes:
        is_turkic = dotless_votes > dotted_votes
    else:
        dotless_words = sum(count for word, count in word_counts.items() if "ı" in word)
        is_turkic = dotless_words > _DOTLESS_SHARE * word_counts.total()
    return "İI" if is_turkic else "İ"


def _most_frequent(counts: Counter[str], limit: int | None, min_count: int) -> list[str]:
    # Ties go by spelling, so that the order of the text does not change the ids.
    ranked = sorted(counts, key=lambda token: (-counts[token], token))
    return [token for token in ranked[:limit] if counts[token] >= min_count]

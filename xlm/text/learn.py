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

LISTED_KINDS = ("word", "char")
_DOTLESS_SHARE = 0.02  # of words; in Turkish, a quarter have an ı
_NO_LIMIT = 1_000_000
_LONGEST_SENTENCE = 1000  # characters; the trainer ignores very long sentences
_ALPHABET_SHARE = 0.75  # of the free slots; the rest is left for longer pieces


def check_size(kind: str, size: int, reserved: int = 0) -> None:
    """Raise if `size` (0 is no limit) is too small, given `reserved` more special tokens."""
    listed = kind in LISTED_KINDS
    # Subwords need the 256 bytes, the space and one character.
    smallest = len(SPECIALS) + reserved + (1 if listed else 258)
    if 0 < size < smallest:
        raise OptionError(
            f"--vocab-size {size} leaves no room for text beside the special tokens"
            f"{'' if listed else ' and the 256 bytes'}. Use {smallest} or more"
            f"{'' if listed else ', or --tokenizer char'}."
        )


def learn_subwords(sample: Sequence[str], kind: str, size: int, verbatim: bool = False) -> Splitter:
    """Train a lossless sentencepiece model of up to `size` pieces. `verbatim` keeps spacing."""
    size = min(size or _NO_LIMIT, 10 * _NO_LIMIT)  # sentencepiece's time grows with it
    alphabet = _alphabet(sample, size - len(SPECIALS) - 256 - 1)
    # sentencepiece insists on covering 98% of characters, which a small size cannot always do.
    # It is shown only those that fit; the others fall back to bytes.
    covered = re.compile(f"[{re.escape(''.join(alphabet))} ]{{1,{_LONGEST_SENTENCE}}}")
    sentences = [part for text in sample for part in covered.findall(text) if part.strip(" ")]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        # The last sentence makes sure that a space has a piece.
        sentence_iterator=iter([*sentences, f"{alphabet[0]} {alphabet[0]}"]),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not verbatim,
        allow_whitespace_only_pieces=verbatim,
        unk_id=0,
        pad_id=1,
        bos_id=2,
        eos_id=3,
        bos_piece=SPECIALS[2],
        eos_piece=SPECIALS[3],
        control_symbols=list(SPECIALS[4:]),
        num_threads=4,  # fixed, because unigram's result depends on it
        minloglevel=2,
    )
    return Subwords(model.getvalue())


def _alphabet(sample: Sequence[str], slots: int) -> list[str]:
    counts: Counter[str] = Counter()
    for text in sample:
        counts.update(text)
    for character in f" \t\n\r\0▅{SPACE_MARK}":  # sentencepiece gives these no piece of their own
        del counts[character]
    rarest = counts.total() // 1_000_000
    kept = _most_frequent(counts, max(1, int(slots * _ALPHABET_SHARE)), min_count=rarest)
    return kept or ["a"]


def learn_listed(texts: Iterable[str], kind: str, size: int, min_freq: int = 1) -> Splitter:
    """Build a vocabulary of the most frequent words or characters."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.split() if kind == "word" else text)
    if kind == "word":
        capitals, cased, counts = _turkic_capitals(counts), counts, Counter()
        for word, count in cased.items():
            counts[lower_case(word, capitals)] += count
    for token in [token for token in counts if token in SPECIALS or is_tag(token)]:
        del counts[token]
    tokens = _most_frequent(counts, size - len(SPECIALS) if size else None, min_count=min_freq)
    if not tokens:
        raise OptionError(
            f"no {kind} occurs {min_freq} times or more, so the vocabulary would be empty. "
            "Lower --min-freq, or add text."
        )
    tokens = [*SPECIALS, *tokens]
    return Words(tokens, capitals=capitals) if kind == "word" else Characters(tokens)


def _turkic_capitals(counts: Counter[str]) -> str:
    """Return the capitals to lower-case as Turkish does. I is ı if more words then occur so."""
    if not any("ı" in word or "İ" in word for word in counts):
        return ""
    words = [word for word in counts if "I" in word]
    dotless, dotted = (sum(lower_case(w, way) in counts for w in words) for way in ("İI", "İ"))
    is_turkic = (
        sum(n for word, n in counts.items() if "ı" in word) > _DOTLESS_SHARE * counts.total()
    )
    return "İI" if dotless > dotted or (dotless == dotted and is_turkic) else "İ"


def _most_frequent(counts: Counter[str], limit: int | None, min_count: int) -> list[str]:
    ranked = sorted(counts, key=lambda token: (-counts[token], token))
    return [token for token in ranked[:limit] if counts[token] >= min_count]

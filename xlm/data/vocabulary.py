"""Training a tokenizer on a corpus, in bounded memory, with small languages upsampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xlm.data.formats import Source
from xlm.data.holdout import HeldOut, split_block
from xlm.data.reader import read_source
from xlm.text.learn import LISTED_KINDS, check_size, learn_listed, learn_subwords
from xlm.text.tokenizer import Tokenizer

# Subwords are learnt in memory, so from no more text than this.
SAMPLE_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class VocabularyOptions:
    kind: str
    size: int  # 0 is no limit
    reserved: int  # how much of `size` is kept for the tasks' special tokens
    min_freq: int
    lang_alpha: float
    lower: bool = True  # whether words lose their capitals


def learn_vocabulary(
    sources: Sequence[Source], held: HeldOut, options: VocabularyOptions
) -> Tokenizer:
    check_size(options.kind, options.size, options.reserved)
    size = options.size - options.reserved if options.size else 0
    if options.kind in LISTED_KINDS:
        # Words and characters are only counted, so they can be streamed from all of the text.
        separator = " " if options.kind == "word" else ""
        blocks = (separator.join(texts) for _, texts in _training_text(sources, held))
        splitter = learn_listed(blocks, options.kind, size, options.min_freq, lower=options.lower)
        return Tokenizer(splitter)
    sample = balanced_sample(sources, held, options.lang_alpha)
    verbatim = sources[0].options.lines == "document"
    return Tokenizer(learn_subwords(sample, options.kind, size, verbatim))


def _training_text(sources: Sequence[Source], held: HeldOut) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield each side of each block, with its language."""
    for source in sources:
        for block in read_source(source):
            training, _ = split_block(block, held)
            yield from zip(source.languages, training.sides, strict=True)


class _StridedSample:
    """Keeps every nth row of a stream; n doubles whenever the sample outgrows its limit."""

    def __init__(self, limit: int) -> None:
        self.rows: list[str] = []
        self.characters = 0
        self.stream_characters = 0
        self._stream_rows = 0
        self._limit = limit
        self._stride = 1

    def add(self, texts: Sequence[str]) -> None:
        first_due = -self._stream_rows % self._stride
        taken = texts[first_due :: self._stride]
        self._stream_rows += len(texts)
        self.stream_characters += sum(map(len, texts))
        self.rows += taken
        self.characters += sum(map(len, taken))
        while self.characters > self._limit and len(self.rows) > 1:
            self.rows = self.rows[::2]
            self._stride *= 2
            self.characters = sum(map(len, self.rows))


def balanced_sample(
    sources: Sequence[Source], held: HeldOut, alpha: float, limit: int = SAMPLE_CHARACTERS
) -> list[str]:
    """Sample up to about `limit` characters, with languages in proportion to size^alpha."""
    languages: set[str] = set()
    for source in sources:
        languages.update(source.languages)
    samples = {language: _StridedSample(limit // len(languages)) for language in sorted(languages)}
    for language, texts in _training_text(sources, held):
        samples[language].add(texts)

    weights: dict[_StridedSample, float] = {}
    for sample in samples.values():
        if sample.characters:
            weights[sample] = sample.stream_characters**alpha
    if not weights:
        return []
    # A language gets `scale * weight` characters. Small languages are repeated rather than large
    # ones cut, as far as the limit allows.
    scale = max(sample.characters / weight for sample, weight in weights.items())
    scale = min(scale, limit / sum(weights.values()))
    chosen = []
    for sample, weight in weights.items():
        rows = sample.rows
        count = max(1, round(len(rows) * scale * weight / sample.characters))
        chosen += [rows[index * len(rows) // count] for index in range(count)]
    return chosen

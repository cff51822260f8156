"""Training a tokenizer on a corpus, in bounded memory, with small languages upsampled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xlm.data.holdout import HeldOut, split_block
from xlm.data.reader import read_source
from xlm.data.sources import Source
from xlm.text.learn import LISTED_KINDS, check_size, learn_listed, learn_subwords
from xlm.text.tokenizer import Tokenizer

SAMPLE_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class VocabularyOptions:
    kind: str
    size: int  # 0 is no limit
    reserved: int  # how much of `size` is kept for the tasks' special tokens
    min_freq: int
    lang_alpha: float


def learn_vocabulary(
    sources: Sequence[Source], held: HeldOut, options: VocabularyOptions
) -> Tokenizer:
    check_size(options.kind, options.size, options.reserved)
    size = options.size and options.size - options.reserved
    if options.kind in LISTED_KINDS:
        separator = " " if options.kind == "word" else ""
        blocks = (separator.join(texts) for _, texts in _training_text(sources, held))
        return Tokenizer(learn_listed(blocks, options.kind, size, options.min_freq))
    sample = balanced_sample(sources, held, options.lang_alpha)
    verbatim = sources[0].options.lines == "document"
    return Tokenizer(learn_subwords(sample, options.kind, size, verbatim))


def _training_text(sources: Sequence[Source], held: HeldOut) -> Iterator[tuple[str, Sequence[str]]]:
    for source in sources:
        for block in read_source(source):
            yield from zip(source.languages, split_block(block, held)[0].sides, strict=True)


class _StridedSample:
    """Keeps every nth row of a stream; n doubles whenever the sample outgrows its limit."""

    def __init__(self, limit: int) -> None:
        self.rows: list[str] = []
        self.size = self.seen_size = 0
        self._limit, self._stride, self._seen = limit, 1, 0

    def add(self, texts: Sequence[str]) -> None:
        taken = texts[-self._seen % self._stride :: self._stride]
        self._seen += len(texts)
        self.seen_size += sum(map(len, texts))
        self.rows += taken
        self.size += sum(map(len, taken))
        while self.size > self._limit and len(self.rows) > 1:
            self.rows, self._stride = self.rows[::2], self._stride * 2
            self.size = sum(map(len, self.rows))


def balanced_sample(
    sources: Sequence[Source], held: HeldOut, alpha: float, limit: int = SAMPLE_CHARACTERS
) -> list[str]:
    """Sample up to about `limit` characters, with languages in proportion to size^alpha."""
    languages = {language for source in sources for language in source.languages}
    samples = {language: _StridedSample(limit // len(languages)) for language in sorted(languages)}
    for language, texts in _training_text(sources, held):
        samples[language].add(texts)
    weights = {sample: sample.seen_size**alpha for sample in samples.values() if sample.size}
    if not weights:
        return []
    # Small languages are repeated rather than large ones cut, as far as the limit allows.
    scale = max(sample.size / weight for sample, weight in weights.items())
    scale = min(scale, limit / sum(weights.values()))
    chosen = []
    for sample, weight in weights.items():
        count = max(1, round(len(sample.rows) * scale * weight / sample.size))
        chosen += [sample.rows[i * len(sample.rows) // count] for i in range(count)]
    return chosen

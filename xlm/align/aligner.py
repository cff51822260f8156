"""Word links from the similarity of hidden states, as in awesome-align (Dou and Neubig, 2021)."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from xlm.align.gold import Gold, Link, diagonal
from xlm.align.options import AlignOptions
from xlm.config import EmbedOptions
from xlm.inference.pooling import embedding_task, layer_index
from xlm.inference.words import Pieces, piece_states, split_words
from xlm.paths import user_path
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

Pair = tuple[str, str]

_THRESHOLD = 1e-3  # of a link's probability, in both directions
_PAIRS_AT_ONCE = 512


class Aligner:
    def __init__(
        self, network: MultiTaskModel, options: AlignOptions, languages: Sequence[str] = ()
    ) -> None:
        """`languages` are those of the two sides, for a model with language embeddings."""
        self._task, self._options = embedding_task(network.by_name.values()), options
        layers, asked = network.transformer.config.layers, options.layer
        self.layer = layer_index(round(2 * layers / 3) if asked is None else asked, layers)
        self._languages = languages

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[list[Link]]:
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            sides = zip(*pairs[start : start + _PAIRS_AT_ONCE], strict=True)
            first, second = (self._read(texts, side) for side, texts in enumerate(sides))
            yield from (_links(*a, *b) for a, b in zip(first, second, strict=True))

    def _read(self, texts: Sequence[str], side: int) -> list[tuple[Pieces, Tensor]]:
        task = self._task
        split = split_words(task.tokenizer, [checked(text).split() for text in texts])
        named = EmbedOptions(lang=self._languages[side] if self._languages else None)
        language = task.input_language([i for each in split for i in each.ids], named)
        states = piece_states(task, split, language, self.layer, self._options.batch_size)
        return list(zip(split, states, strict=True))


def _links(first: Pieces, queries: Tensor, second: Pieces, keys: Tensor) -> list[Link]:
    scores = queries @ keys.T
    rows, columns = (
        ((scores.softmax(0) > _THRESHOLD) & (scores.softmax(1) > _THRESHOLD)).nonzero().T
    )
    return sorted({*zip(first.owners[rows].tolist(), second.owners[columns].tolist(), strict=True)})


class Scorer:
    """Scores links against --gold. It reads that file first, so that a fault in it shows early."""

    def __init__(self, pairs: Sequence[Pair], options: AlignOptions, name: str) -> None:
        assert options.gold
        self._sizes, self._name = [(len(a.split()), len(b.split())) for a, b in pairs], name
        self._gold = Gold(user_path(options.gold), self._sizes, options.gold_base)

    def __call__(self, links: Sequence[Sequence[Link]]) -> dict[str, float]:
        floor = self._gold.scores([diagonal(*size) for size in self._sizes])["aer"]
        scores = self._gold.scores(links) | {"aer_diagonal": floor}
        return {f"align/{self._name}/{metric}": score for metric, score in scores.items()}

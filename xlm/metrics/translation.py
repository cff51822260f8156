"""BLEU and chrF by sacreBLEU, with words as the references' script has them, and their floors."""

import itertools
import zlib
from collections.abc import Collection, Sequence

import regex

from xlm.data.languages import UNSPACED
from xlm.errors import warn

References = Sequence[Sequence[str]]  # any number for each text

_UNSPACED_SHARE = 0.2  # of the letters; such text often holds names in Latin letters


def spaced(text: str) -> str:
    """Make each character a word, with its marks, in the scripts that have no spaces."""
    return regex.sub(rf"{UNSPACED}\p{{M}}*", r" \g<0> ", text)


def without_subwords(
    written: Sequence[str], references: References
) -> tuple[list[str], References]:
    """Join the pieces of references that a tokenizer has split, and so those of the outputs."""
    texts = list(itertools.chain(*references))
    marked = any(regex.search(r"\w@@ \w", text) for text in texts)
    pieced = 2 * sum(text.startswith("▁") for text in texts) > len(texts)
    if not marked and not pieced:
        return list(written), references
    warn("the references are split into subwords, which inflates scores, so those are joined")

    def joined(text: str) -> str:
        whole = text.replace(" ", "").replace("▁", " ").strip() if pieced else text
        return regex.sub(r"@@( |$)", "", whole)

    return list(map(joined, written)), [list(map(joined, some)) for some in references]


def _tokenizer(references: References) -> str:
    text = "".join(itertools.chain(*references))
    letters, unspaced, han = (len(regex.findall(p, text)) for p in (r"\w", UNSPACED, r"\p{Han}"))
    if unspaced <= _UNSPACED_SHARE * letters:
        return "13a"
    return "zh" if han > 0.95 * unspaced else "char"


def bleu_and_chrf(
    hypotheses: Sequence[str], references: References, wanted: Collection[str] = ("bleu", "chrf")
) -> dict[str, float | str]:
    """Return corpus scores and their signatures."""
    from sacrebleu.metrics.bleu import BLEU  # slow to import, and most runs never need it
    from sacrebleu.metrics.chrf import CHRF

    metrics = {"bleu": BLEU(tokenize=_tokenizer(references)), "chrf": CHRF()}
    metrics["chrf++"] = CHRF(word_order=2)
    streams = list(itertools.zip_longest(*references))
    metrics = {kind: metric for kind, metric in metrics.items() if kind in wanted}
    scores = {kind: float(m.corpus_score(hypotheses, streams).score) for kind, m in metrics.items()}
    return {**scores, **{f"{k}_signature": str(m.get_signature()) for k, m in metrics.items()}}


def translation_scores(
    sources: Sequence[str],
    written: Sequence[str],
    references: Sequence[str],
    wanted: Collection[str],
) -> dict[str, float | str]:
    """Return the `wanted` metrics' scores, or all if none is named."""
    written, joined = without_subwords(written, [[text] for text in references])
    scores = bleu_and_chrf(written, joined, wanted or ("bleu", "chrf", "chrf++"))
    if not wanted or "length_ratio" in wanted:
        scores["length_ratio"] = length_ratio(written, [text for (text,) in joined])
    if not wanted or "floors" in wanted:
        floors = {"chrf_copy": sources}
        if others := _other_sources(sources):
            floors["chrf_wrong_source"] = [written[other] for other in others]
        scores |= {name: bleu_and_chrf(t, joined, ["chrf"])["chrf"] for name, t in floors.items()}
    return scores


def length_ratio(written: Sequence[str], references: Sequence[str]) -> float:
    """Count characters without spaces, as chrF does, so that it holds in every script."""
    ours, theirs = (len("".join(" ".join(texts).split())) for texts in (written, references))
    return ours / max(1, theirs)


def _other_sources(sources: Sequence[str]) -> list[int]:
    """Return for each source the index of another of like length; none if all are the same."""
    place = {source: index for index, source in enumerate(sources)}
    # Not in the text's order, where a neighbour is often a variant or on the same topic.
    ranked = sorted(place, key=lambda source: (len(source), zlib.crc32(source.encode())))
    if len(ranked) < 2:
        return []
    neighbour = {s: ranked[n ^ 1 if n ^ 1 < len(ranked) else n - 1] for n, s in enumerate(ranked)}
    return [place[neighbour[source]] for source in sources]

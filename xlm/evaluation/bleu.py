"""BLEU and chrF, by sacreBLEU, with words found as the references' script calls for."""

import itertools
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
    streams = list(itertools.zip_longest(*references))
    metrics = {kind: metric for kind, metric in metrics.items() if kind in wanted}
    scores = {kind: float(m.corpus_score(hypotheses, streams).score) for kind, m in metrics.items()}
    return {**scores, **{f"{k}_signature": str(m.get_signature()) for k, m in metrics.items()}}

"""BLEU and chrF, by sacreBLEU."""

import itertools
from collections.abc import Collection, Sequence

from xlm.data.languages import language_code

# Languages without spaces between words, where sacreBLEU's default would see a line as one token.
_BLEU_TOKENIZERS = {"zh": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo", "dz"), "char")
_OTHER_NAMES = {"cmn": "zh", "yue": "zh", "jpn": "ja", "tha": "th", "khm": "km", "mya": "my"}


def bleu_and_chrf(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str,
    wanted: Collection[str] = ("bleu", "chrf"),
) -> dict[str, float | str]:
    """Return corpus scores and their signatures. A text may have any number of references."""
    from sacrebleu.metrics.bleu import BLEU  # slow to import, and most runs never need it
    from sacrebleu.metrics.chrf import CHRF

    language = language.partition("_")[0]
    code = language_code(language) or _OTHER_NAMES.get(language, "")
    metrics = {"bleu": BLEU(tokenize=_BLEU_TOKENIZERS.get(code, "13a")), "chrf": CHRF()}
    streams = list(itertools.zip_longest(*references))
    metrics = {kind: metric for kind, metric in metrics.items() if kind in wanted}
    scores = {kind: float(m.corpus_score(hypotheses, streams).score) for kind, m in metrics.items()}
    return {**scores, **{f"{k}_signature": str(m.get_signature()) for k, m in metrics.items()}}

"""BLEU and chrF by sacreBLEU, with words as the references' script has them, and their floors.

A floor is a score that needs no network: of copying the source, of the output for another source,
or of a lexicon alone. A model has learnt something only as far as it is above them.
"""

import itertools
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import regex

from xlm.data.languages import UNSPACED
from xlm.errors import warn

References = Sequence[Sequence[str]]  # any number for each text

# Text is scored by characters once this share of its letters is of a script without spaces.
# The share is low because such text often holds names in Latin letters.
_UNSPACED_SHARE = 0.2
# Such text is Chinese if this share of those letters is Han. Japanese has many kana among them.
_HAN_SHARE = 0.95


def spaced(text: str) -> str:
    """Make each character a word, with its marks, in the scripts that have no spaces."""
    return regex.sub(rf"{UNSPACED}\p{{M}}*", r" \g<0> ", text)


def without_subwords(
    hypotheses: Sequence[str], references: References
) -> tuple[list[str], References]:
    """Join the pieces of references that a tokenizer has split, and so those of the outputs."""
    texts = list(itertools.chain.from_iterable(references))
    # subword-nmt and fastBPE write "Leh@@ rer", and sentencepiece writes "▁Leh rer".
    has_bpe_marks = any(regex.search(r"\w@@ \w", text) for text in texts)
    with_space_mark = [text for text in texts if text.startswith("▁")]
    is_sentencepiece = len(with_space_mark) > len(texts) / 2
    if not has_bpe_marks and not is_sentencepiece:
        return list(hypotheses), references
    warn("the references are split into subwords, which inflates scores, so those are joined")
    joined_references = [_join_subwords(row, is_sentencepiece) for row in references]
    return _join_subwords(hypotheses, is_sentencepiece), joined_references


def _join_subwords(texts: Sequence[str], is_sentencepiece: bool) -> list[str]:
    joined = []
    for text in texts:
        if is_sentencepiece:
            text = text.replace(" ", "").replace("▁", " ").strip()
        joined.append(regex.sub(r"@@( |$)", "", text))
    return joined


def _bleu_tokenizer(references: References) -> str:
    """Return the name of the sacreBLEU tokenizer that suits the references' script."""
    text = "".join(itertools.chain.from_iterable(references))
    letters = len(regex.findall(r"\w", text))
    unspaced = len(regex.findall(UNSPACED, text))
    if unspaced <= _UNSPACED_SHARE * letters:
        return "13a"  # sacreBLEU's default, which splits at spaces and punctuation
    han = len(regex.findall(r"\p{Han}", text))
    return "zh" if han > _HAN_SHARE * unspaced else "char"


def sentence_chrfs(hypotheses: Sequence[str], references: Sequence[str]) -> list[float]:
    from sacrebleu.metrics.chrf import CHRF

    metric = CHRF()
    pairs = zip(hypotheses, references, strict=True)
    return [metric.sentence_score(text, [reference]).score for text, reference in pairs]


def sacrebleu_metrics(
    references: References, wanted: Collection[str]
) -> tuple[dict[str, Any], list[Any]]:
    """Return those of bleu, chrf and chrf++ that are `wanted`, and the references for them."""
    from sacrebleu.metrics.bleu import BLEU  # slow to import, and most runs never need it
    from sacrebleu.metrics.chrf import CHRF

    metrics: dict[str, BLEU | CHRF] = {}
    if "bleu" in wanted:
        metrics["bleu"] = BLEU(tokenize=_bleu_tokenizer(references))
    if "chrf" in wanted:
        metrics["chrf"] = CHRF()
    if "chrf++" in wanted:
        metrics["chrf++"] = CHRF(word_order=2)
    # sacreBLEU takes all first references, then all second ones, with None where a text has fewer.
    return metrics, list(itertools.zip_longest(*references))


def bleu_and_chrf(
    hypotheses: Sequence[str], references: References, wanted: Collection[str] = ("bleu", "chrf")
) -> dict[str, float | str]:
    """Return the `wanted` corpus scores, each with its signature under NAME_signature."""
    metrics, streams = sacrebleu_metrics(references, wanted)
    scores: dict[str, float | str] = {}
    for name, metric in metrics.items():
        scores[name] = float(metric.corpus_score(hypotheses, streams).score)
    for name, metric in metrics.items():
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores


def translation_scores(
    sources: Sequence[str],
    hypotheses: Sequence[str],
    references: Sequence[str],
    wanted: Collection[str],
    word_for_word: Callable[[str], str] | None = None,
) -> dict[str, float | str]:
    """Return the `wanted` metrics' scores, or all if none is named."""
    if not wanted:
        wanted = ("bleu", "chrf", "chrf++", "length_ratio", "floors")
    hypotheses, reference_lists = without_subwords(hypotheses, [[text] for text in references])
    scores = bleu_and_chrf(hypotheses, reference_lists, wanted)
    if "length_ratio" in wanted:
        scores["length_ratio"] = length_ratio(hypotheses, [texts[0] for texts in reference_lists])
    if "floors" in wanted:
        scores["chrf_copy"] = _chrf(sources, reference_lists)
        if len(set(sources)) > 1:
            mismatched = [hypotheses[index] for index in _wrong_source_indices(sources)]
            scores["chrf_wrong_source"] = _chrf(mismatched, reference_lists)
        if word_for_word:
            glosses = [word_for_word(source) for source in sources]
            glosses, _ = without_subwords(glosses, [[text] for text in references])
            floors = bleu_and_chrf(glosses, reference_lists)
            scores["chrf_word_for_word"] = floors["chrf"]
            scores["bleu_word_for_word"] = floors["bleu"]
    return scores


def _chrf(hypotheses: Sequence[str], references: References) -> float:
    return float(bleu_and_chrf(hypotheses, references, ["chrf"])["chrf"])


def length_ratio(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """Compare lengths in characters without spaces, as chrF does, which holds in every script."""
    return _length_without_spaces(hypotheses) / max(1, _length_without_spaces(references))


def _length_without_spaces(texts: Sequence[str]) -> int:
    words = " ".join(texts).split()
    return len("".join(words))


def _wrong_source_indices(sources: Sequence[str]) -> list[int]:
    """Return for each source the index of a different one of like length. Two must differ."""
    index_of = {source: index for index, source in enumerate(sources)}
    # Ties go by a hash: in the text's order, a neighbour is often a variant or on the same topic.
    by_length = sorted(index_of, key=lambda source: (len(source), zlib.crc32(source.encode())))
    partner_of = {}
    for rank, source in enumerate(by_length):
        # The first and second swap, then the third and fourth. An odd last one looks back.
        if rank % 2 == 0 and rank + 1 < len(by_length):
            partner_of[source] = by_length[rank + 1]
        else:
            partner_of[source] = by_length[rank - 1]
    return [index_of[partner_of[source]] for source in sources]

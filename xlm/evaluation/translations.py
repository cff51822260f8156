"""BLEU and chrF, by sacreBLEU."""

import itertools
from collections.abc import Collection, Sequence

import torch

from xlm.config import GenerateOptions
from xlm.data.language_names import language_code
from xlm.tasks.batch import Request
from xlm.tasks.network import Network
from xlm.tasks.translation import TRANSLATE, Direction, TranslationLM

# Languages that put no spaces between words. sacreBLEU's usual tokenizer would see a line as one.
_BLEU_TOKENIZERS = {"zh": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo", "dz"), "char")
_OTHER_NAMES = {"cmn": "zh", "yue": "zh", "jpn": "ja", "tha": "th", "khm": "km", "mya": "my"}


def translators(network: Network) -> dict[Direction, TranslationLM]:
    tasks = (task for task in network.by_name.values() if isinstance(task, TranslationLM))
    return {direction: task for task in tasks for direction in task.directions}


@torch.no_grad()
def translation_scores(
    task: TranslationLM, pairs: Sequence[tuple[str, str]], options: GenerateOptions
) -> tuple[dict[str, float], dict[str, str]]:
    """From `options.lang` into `options.to`: the scores, and their signatures."""
    outputs = task.respond(TRANSLATE, [Request(source, 0) for source, _ in pairs], options)
    written, references = [each.text for (each,) in outputs], [[target] for _, target in pairs]
    scores, signatures = overlap_scores(written, references, str(options.to), ("bleu", "chrf"))
    prefix = f"translation/{options.lang}-{options.to}/"
    return {prefix + n: s for n, s in scores.items()}, {
        prefix + n: s for n, s in signatures.items()
    }


def overlap_scores(
    written: Sequence[str],
    references: Sequence[Sequence[str]],
    language: str,
    wanted: Collection[str],
) -> tuple[dict[str, float], dict[str, str]]:
    """Each text may have any number of references."""
    from sacrebleu.metrics.bleu import BLEU  # slow to import, and most runs never need it
    from sacrebleu.metrics.chrf import CHRF

    language = language.partition("_")[0]
    code = language_code(language) or _OTHER_NAMES.get(language, "")
    metrics = {"bleu": BLEU(tokenize=_BLEU_TOKENIZERS.get(code, "13a")), "chrf": CHRF()}
    streams, scores, signatures = list(itertools.zip_longest(*references)), {}, {}
    for kind, metric in metrics.items():
        if kind in wanted:
            scores[kind] = float(metric.corpus_score(written, streams).score)
            signatures[f"{kind}_signature"] = str(metric.get_signature())
    return scores, signatures

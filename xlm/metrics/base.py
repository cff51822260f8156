"""Metric definitions: whether lower is better, the scale, and how each is computed and shown."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """Describes the scores called OBJECTIVE/LANG/`name`. A task lists its own in `metrics`."""

    name: str
    _: dataclasses.KW_ONLY
    lower_is_better: bool = False
    scale: int | None = None  # 1 for a fraction, shown in percent; 100 for points, as in BLEU
    slow: bool = False  # comes from `Task.evaluate`, and not from the pass that computes the loss
    always: bool = False  # validation computes it, though slow, whatever --best-metric is
    title: str = ""  # in the training log, if not its name
    needs: str = "data of the kind and the languages that it was trained on"  # for error messages
    variants: tuple[str, ...] = ()  # the names of its scores, if they differ from `name`
    by_type: bool = False  # it also has scores such as f1_PER

    def shown(self, score: float) -> str:
        if self.scale == 1:
            return f"{score:.1%}"
        return f"{score:.2f}" if score >= 10 else f"{score:.3f}"


_PAIRS = "pairs, as in en,de=test.en,test.de"
_TRANSLATOR = f"a model that translates, and {_PAIRS}, in its languages"

LOSSES = (
    Metric("loss", lower_is_better=True),
    Metric("perplexity", lower_is_better=True),
    Metric("bits_per_byte", lower_is_better=True, needs="a causal or masked model, and text"),
)
ACCURACY = Metric("accuracy", scale=1, by_type=True)
ACCURACY_FLOOR = "accuracy_floor"  # the score of always giving the data's commonest label
RETRIEVAL = Metric("retrieval", scale=1, slow=True, needs=f"two or more {_PAIRS}")
GAIN = Metric(
    "gain", slow=True, title="TLM gain", needs=f"a model that fills masks, and two or more {_PAIRS}"
)
BLEU = Metric("bleu", scale=100, slow=True, title="BLEU", needs=_TRANSLATOR)
CHRF = Metric("chrf", scale=100, slow=True, title="chrF", needs=_TRANSLATOR)
CHRF_PLUS = Metric("chrf++", scale=100, slow=True, title="chrF++", needs=_TRANSLATOR)
LENGTH_RATIO = Metric("length_ratio", slow=True, title="length ratio", needs=_TRANSLATOR)
FLOORS = Metric(
    "floors",
    scale=100,
    slow=True,
    needs=_TRANSLATOR,
    variants=("chrf_copy", "chrf_wrong_source", "chrf_word_for_word", "bleu_word_for_word"),
)
NGRAMS = Metric(
    "ngrams",
    scale=1,
    slow=True,
    needs="a classifier or a tagger whose run has finished, and labelled data",
    variants=("accuracy_ngrams", "f1_ngrams", "accuracy_network", "f1_network"),
)

_OF_EVERY_MODEL = (*LOSSES, ACCURACY, RETRIEVAL, GAIN)


class Metrics(dict[str, Metric]):
    """The metrics by name: the ones common to all models, and then those of a model's tasks."""

    def __init__(self, task_metrics: Iterable[Metric] = ()) -> None:
        super().__init__()
        for metric in (*_OF_EVERY_MODEL, *task_metrics):
            self[metric.name] = metric

    def of(self, score: str) -> Metric:
        """Return the metric for a score's full name. For an undeclared one, higher is better."""
        if score.removeprefix("valid/").startswith("retrieval/"):
            return RETRIEVAL
        name = score.rpartition("/")[2].removesuffix("_signature").removesuffix("_floor")
        for metric in self.values():
            if name in (metric.variants or [metric.name]):
                return metric
        for metric in self.values():
            if metric.by_type and name.startswith(f"{metric.name}_"):
                return metric
        return Metric(name)

"""The claims of Lample and Conneau (2019), with the `tiny` preset on Multi30k."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.command import row, table
from benchmarks.lab import Lab, Scores, by_seed, effort
from benchmarks.presets import fixed_preset

_TEST = "test_2016_flickr"
_FEW = 2000  # lines or pairs
_LAYERS = range(5)
# TLM cannot spread its masks, so the masked model that it is compared with does not either.
_TINY = fixed_preset("tiny") | {"spread_masks": False, "threads": 1, "device": "cpu"}
_PRETRAINING = {"masked": "masked", "masked+TLM": "masked+translation"}


def _train_tiny(lab: Lab, name: str, seed: int, **flags: Any) -> Path:
    return lab.train(f"{name}-{seed}", **_TINY | flags, seed=seed)


def _pretrained(lab: Lab, objective: str, seed: int) -> Path:
    return _train_tiny(
        lab,
        objective,
        seed,
        task=_PRETRAINING[objective],
        translate_share=0,
        train=[lab.multi30k("train", "en", other) for other in ("de", "cs")],
        valid=[lab.multi30k("val", "en", other) for other in ("de", "cs")],
        max_update=5000,
    )


def alignment(lab: Lab) -> None:
    def measure(objective: str, seed: int) -> Scores:
        run = _pretrained(lab, objective, seed)
        data = [lab.multi30k(_TEST, "en", other) for other in ("de", "cs")]
        return effort(run) | lab.evaluate(run, data=data, metrics=["retrieval", "gain"], threads=1)

    table(
        "Retrieval among 1,000 sentences, by centred vectors of the last layer",
        ["Objective", "Million tokens", "en→de", "en→cs", "TLM gain: en-de", "en-cs"],
    )
    by_objective = lab.compare(list(_PRETRAINING), measure)
    for objective, runs in by_objective.items():
        row(
            objective,
            by_seed(runs, "millions", ".2f"),
            *(by_seed(runs, f"retrieval/en-{n}/accuracy@4", ".1%") for n in ("de", "cs")),
            *(by_seed(runs, f"tlm/en-{n}/gain", ".2f") for n in ("de", "cs")),
        )
    _draw(by_objective, lab.runs / "alignment.png")


def _draw(by_objective: dict[str, list[Scores]], path: Path) -> None:
    figure = Figure((7, 2.8), layout="constrained")
    for axes, other in zip(figure.subplots(1, 2, sharey=True), ("de", "cs"), strict=True):
        for colour, (objective, runs) in enumerate(by_objective.items()):
            for n, scores in enumerate(runs):
                shares = [scores[f"retrieval/en-{other}/accuracy@{layer}"] for layer in _LAYERS]
                axes.plot(_LAYERS, shares, f"C{colour}.-", label=None if n else objective)
        axes.set(title=f"en→{other}", xlabel="layer", xticks=_LAYERS)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("translations found")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def few_lines(lab: Lab) -> None:
    czech = lab.multi30k("train", "cs", lines=_FEW)
    helpers = [lab.multi30k("train", language) for language in ("en", "de")]
    # Alone, the full budget is thirty passes, so a shorter run is given its chance too.
    conditions = {"alone": ([], 900), "helped": (helpers, 900), "alone-briefly": ([], 300)}

    def measure(name: str, seed: int) -> Scores:
        others, updates = conditions[name]
        run = _train_tiny(
            lab,
            f"czech-{name}",
            seed,
            train=[czech, *others],
            lang_alpha=0,
            valid=lab.multi30k("val", "cs"),
            dropout=0.3,
            max_update=updates,
            valid_updates=100,
        )
        return effort(run) | lab.evaluate(run, data=lab.multi30k(_TEST, "cs"), threads=1)

    table("A causal model of 2,000 Czech lines", ["Czech", "Million tokens", "Bits per byte"])
    for name, runs in lab.compare(list(conditions), measure).items():
        row(name, by_seed(runs, "millions", ".2f"), by_seed(runs, "causal/cs/bits_per_byte", ".3f"))


def few_pairs(lab: Lab) -> None:
    pairs = lab.multi30k("train", "en", "de", lines=_FEW)

    def measure(start: str, seed: int) -> Scores:
        # From scratch, only its vocabulary is taken. It has seen no pair as a pair.
        origin = {"tokenizer" if start == "scratch" else "init": _pretrained(lab, "masked", seed)}
        run = _train_tiny(
            lab,
            f"pairs-{start}",
            seed,
            **origin,
            task="translation",
            translate_share=1,
            directions="en-de",
            train=pairs,
            dropout=0.2,
            max_update=700,
            valid=lab.multi30k("val", "en", "de", lines=300),
            lr=0.02,
            best_metric="translation/en-de/bleu",  # which goes on rising after the loss has turned
        )
        data = lab.multi30k(_TEST, "en", "de")
        return lab.evaluate(run, data=data, metrics=["bleu", "chrf"], threads=1)

    table("English→German from 2,000 pairs", ["Start", "BLEU", "chrF"])
    lab.compare(["masked"], lambda objective, seed: effort(_pretrained(lab, objective, seed)))
    for start, runs in lab.compare(["scratch", "pretrained"], measure).items():
        row(start, *(by_seed(runs, f"translation/en-de/{n}", ".1f") for n in ("bleu", "chrf")))


def contrastive(lab: Lab) -> None:
    conditions = {"default": {}, "without": {"contrastive": 0}}

    def measure(name: str, seed: int) -> Scores:
        run = _train_tiny(
            lab,
            f"contrastive-{name}",
            seed,
            **conditions[name],
            max_minutes=10,
            task="translation",
            train=lab.multi30k("train", "en", "de"),
            valid=lab.multi30k("val", "en", "de"),
        )
        flags = {"data": lab.multi30k(_TEST, "en", "de"), "to": "de", "threads": 1}
        return effort(run) | lab.evaluate(run, **flags, metrics=["retrieval", "bleu"], center=False)

    table(
        "Ten minutes of --task translation on one core; vectors as `xlm embed` gives them",
        ["Contrastive term", "Updates", "Retrieval en→de", "BLEU en→de"],
    )
    names = {"updates": ",", "retrieval/en-de/accuracy@4": ".1%", "translation/en-de/bleu": ".1f"}
    for name, runs in lab.compare(list(conditions), measure).items():
        row(name, *(by_seed(runs, score, style) for score, style in names.items()))

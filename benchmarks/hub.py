"""Measure imported and exported models beside transformers, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.hub DATA

DATA holds tinyshakespeare/input.txt, multi30k/train.{en,de} and tatoeba/tatoeba.*.
It downloads distilgpt2 and xlm-roberta-base.
"""

import math
import operator
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import xlm
from benchmarks.command import (
    add_rounds,
    describe_machine,
    parser_for,
    require_data,
    row,
    spread,
    table,
)
from benchmarks.speed.bench import Bench, Run
from benchmarks.speed.training import PAIR_FILES

GPT2, XLM_R = "distilbert/distilgpt2", "FacebookAI/xlm-roberta-base"
_PLAYS = "tinyshakespeare/input.txt"
_WINDOW, _NEW = 128, 32
_WARM_UP, _TIMED = 4, 4  # updates


@torch.inference_mode()
def _perplexity(name: str | Path, text: str) -> float:
    """By transformers, so that the check does not rest on xlm's own loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    windows = ids.unfold(0, _WINDOW + 1, _WINDOW)
    losses = [F.cross_entropy(model(w[None, :-1]).logits[0], w[1:]) for w in windows]
    return math.exp(statistics.fmean(losses))


def fine_tuning(bench: Bench) -> None:
    table(
        "distilgpt2 on Tiny Shakespeare: perplexity of its last 1,000 lines",
        "Before", "After", "Updates", "Training seconds",
    )  # fmt: skip
    lines = (bench.data / _PLAYS).read_text("utf-8").splitlines(keepends=True)
    # Validation, which picks the checkpoint, has lines of its own.
    parts = {"train": lines[:-1200], "valid": lines[-1200:-1000]}
    for name, part in parts.items():
        (bench.scratch / name).write_text("".join(part), "utf-8")
    files = {name: str(bench.scratch / name) for name in parts}
    flags = bench.flags("multi30k", **files, init=GPT2, max_update=40, batch_tokens=512)
    run = bench.ours(flags)
    tuned = xlm.load(flags["savedir"]).export(bench.scratch / "tuned")
    scores = (_perplexity(name, "".join(lines[-1000:])) for name in (GPT2, tuned))
    row(*(f"{score:.1f}" for score in scores), flags["max_update"], f"{run.training_seconds:.0f}")


def trimming(bench: Bench) -> None:
    table(
        f"TLM on Multi30k with xlm-roberta-base: {_TIMED} updates, after {_WARM_UP} to warm up",
        "Contender", "Parameters", "Tokens/s", "Against transformers", "Peak MB", "Share",
    )  # fmt: skip
    sides = [(bench.data / name).read_text("utf-8").split("\n")[:8] for name in PAIR_FILES]
    (valid := bench.scratch / "valid.tsv").write_text(
        "".join(f"{a}\t{b}\n" for a, b in zip(*sides, strict=True)), "utf-8"
    )
    flags = bench.flags(
        "multi30k", init=XLM_R, task="translation", translate_share=0, max_update=_WARM_UP + _TIMED,
        train="en,de=" + ",".join(str(bench.data / name) for name in PAIR_FILES),
        valid=f"en,de={valid}", batch_tokens=1024,
        valid_updates=_WARM_UP,  # so that a row of the log ends with the warm-up
    )  # fmt: skip
    batches = bench.record_batches(flags, updates=flags["max_update"])
    runs: dict[str, list[Run]] = {"xlm, trimmed": [], "xlm, whole": [], "transformers, whole": []}
    trimmed, whole, theirs = runs.values()
    sizes = {}
    for _ in range(bench.rounds):
        for found, more in ((trimmed, {"trim_vocab": True}), (whole, {})):
            found.append(bench.ours(flags | more, _WARM_UP))
            weights = torch.load(Path(flags["savedir"]) / "checkpoint_last.pt", mmap=True)[
                "weights"
            ]
            sizes[found is trimmed] = sum(weight.numel() for weight in weights.values())
        theirs.append(bench.peer(XLM_R, batches, 5e-5, updates=_WARM_UP + _TIMED, warm_up=_WARM_UP))
    for name, found in runs.items():
        cells = [name, f"{sizes[found is trimmed] / 1e6:.1f}M"]
        for figure in map(operator.attrgetter, ("tokens_per_second", "peak_megabytes")):
            ratios = [figure(a) / figure(b) for a, b in zip(found, theirs, strict=True)]
            cells += [f"{statistics.median(map(figure, found)):,.0f}", spread(ratios, ".2f")]
        row(*cells)


def decoding(bench: Bench) -> None:
    table(
        f"Decoding distilgpt2 from text to text, {_NEW} new tokens",
        "Batch", "Beam", "Tokens/s", "Against transformers",
    )  # fmt: skip
    ours, theirs = xlm.load(GPT2), transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    lines = (bench.data / PAIR_FILES[0]).read_text("utf-8").split("\n")
    lengths = {"min_new_tokens": _NEW, "max_new_tokens": _NEW}

    def with_xlm(prompts: list[str], beam: int) -> None:
        ours.generate(prompts, **lengths, **({"beam": beam} if beam > 1 else {"temperature": 0}))

    def with_transformers(prompts: list[str], beam: int) -> None:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        tokenizer.batch_decode(
            theirs.generate(**inputs, **lengths, num_beams=beam, do_sample=False)
        )

    for batch, beam in ((1, 1), (32, 1), (1, 5)):
        rates = {with_xlm: [], with_transformers: []}
        for _ in range(bench.rounds + 1):
            for decode, found in rates.items():
                began = time.perf_counter()
                decode(lines[:batch], beam)
                found.append(batch * _NEW / (time.perf_counter() - began))
        own, peer = (found[1:] for found in rates.values())  # the first round warms up
        ratios = list(map(operator.truediv, own, peer))
        row(batch, beam, f"{statistics.median(own):,.0f}", spread(ratios, ".2f"))


@torch.no_grad()
def _differences(model: xlm.Model, folder: Path, lines: list[str]) -> tuple[int, float]:
    """How many lines get other ids from the export, and the largest difference of a logit."""
    (task,), tokenizer = model.tasks.values(), transformers.AutoTokenizer.from_pretrained(folder)
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    theirs, largest = getattr(transformers, kind).from_pretrained(folder), 0.0
    rows = tokenizer(lines, add_special_tokens=False).input_ids
    for start in range(0, len(lines), 32):
        inputs = tokenizer(lines[start : start + 32], padding=True, return_tensors="pt")
        gaps = (task(inputs.input_ids) - theirs(**inputs).logits).abs().amax(-1)
        largest = max(largest, float(gaps[inputs.attention_mask.bool()].max()))
    return sum(map(operator.ne, rows, map(model.tokenizer.encode, lines))), largest


def exports(bench: Bench) -> None:
    table(
        "Exports of `tiny`, trained on three of Tatoeba's pairs, on all of its lines",
        "Task", "Lines", "With other ids", "Largest difference of a logit",
    )  # fmt: skip
    files = sorted((bench.data / "tatoeba").glob("tatoeba.*"))
    lines = [line for path in files for line in path.read_text("utf-8").split("\n") if line]
    lines.sort(key=lambda line: len(line.encode()))
    stem = bench.data / "tatoeba" / "tatoeba"
    pairs = [f"{n},eng={stem}.{n}-eng.{n},{stem}.{n}-eng.eng" for n in ("deu", "rus", "cmn")]
    for task in ("causal", "masked", "translation"):
        flags = bench.flags("multi30k", task=task, train=pairs, valid=None, preset="tiny")
        model = xlm.train(**flags, max_update=100, overwrite=True)
        wrong, largest = _differences(model, model.export(bench.scratch / task), lines)
        row(task, f"{len(lines):,}", wrong, f"{largest:.1e}")


MEASURES = {each.__name__: each for each in (exports, decoding, trimming, fine_tuning)}


def main() -> None:
    parser = parser_for("hub", __doc__, MEASURES)
    add_rounds(parser)
    options = parser.parse_args()
    require_data(parser, options.data, (_PLAYS, *PAIR_FILES, "tatoeba/tatoeba.deu-eng.deu"))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe_machine("transformers"))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.data, Path(scratch), options.rounds)
        for name in options.only:
            MEASURES[name](bench)


if __name__ == "__main__":
    main()

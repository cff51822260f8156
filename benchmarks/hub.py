"""Measure imported and exported models beside transformers, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.hub DATA

DATA holds tinyshakespeare/input.txt, multi30k/train.{en,de} and tatoeba/tatoeba.*.
It downloads distilgpt2 and xlm-roberta-base.
"""

import math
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
    ratios,
    require_data,
    row,
    table,
)
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import Bench, Run
from benchmarks.speed.training import PAIR_FILES, multi30k_pairs

GPT2 = "distilbert/distilgpt2"
XLM_R = "FacebookAI/xlm-roberta-base"
_PLAYS = "tinyshakespeare/input.txt"
_WINDOW = 128  # tokens
_NEW = 32
_WARM_UP = 4  # updates
_TIMED = 4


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
        ["Before", "After", "Updates", "Training seconds"],
    )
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
        ["Contender", "Parameters", "Tokens/s", "Against transformers", "Peak MB", "Share"],
    )
    english, german = [(bench.data / name).read_text("utf-8").split("\n") for name in PAIR_FILES]
    valid = bench.scratch / "valid.tsv"
    valid.write_text("".join(f"{english[n]}\t{german[n]}\n" for n in range(8)), "utf-8")
    updates = _WARM_UP + _TIMED
    flags = bench.flags(
        "multi30k",
        init=XLM_R,
        task="translation",
        translate_share=0,
        train=multi30k_pairs(bench),
        valid=f"en,de={valid}",
        batch_tokens=1024,
        max_update=updates,
        valid_updates=_WARM_UP,  # so that a row of the log ends with the warm-up
    )
    batches = bench.record_batches(flags, updates=updates)
    trimmed = []
    whole = []
    theirs = []
    for _ in range(bench.rounds):
        trimmed.append(bench.ours(flags | {"trim_vocab": True, "trim_keep": "used"}, _WARM_UP))
        trimmed_size = _parameters(Path(flags["savedir"]))
        whole.append(bench.ours(flags, _WARM_UP))
        whole_size = _parameters(Path(flags["savedir"]))
        theirs.append(bench.peer(XLM_R, batches, 5e-5, updates=updates, warm_up=_WARM_UP))
    _print_contender("xlm, trimmed", trimmed_size, trimmed, theirs)
    _print_contender("xlm, whole", whole_size, whole, theirs)
    _print_contender("transformers, whole", whole_size, theirs, theirs)


def _parameters(run: Path) -> int:
    weights = torch.load(run / "checkpoint_last.pt", weights_only=True, mmap=True)["weights"]
    return sum(weight.numel() for weight in weights.values())


def _print_contender(name: str, parameters: int, runs: list[Run], theirs: list[Run]) -> None:
    cells = [name, f"{parameters / 1e6:.1f}M"]
    for figure in ("tokens_per_second", "peak_megabytes"):
        values = [getattr(run, figure) for run in runs]
        cells.append(f"{statistics.median(values):,.0f}")
        cells.append(ratios(values, [getattr(run, figure) for run in theirs]))
    row(*cells)


def decoding(bench: Bench) -> None:
    table(
        f"Decoding distilgpt2 from text to text, {_NEW} new tokens",
        ["Batch", "Beam", "Tokens/s", "Against transformers"],
    )
    ours = xlm.load(GPT2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    lines = (bench.data / PAIR_FILES[0]).read_text("utf-8").split("\n")
    lengths = {"min_new_tokens": _NEW, "max_new_tokens": _NEW}

    def with_xlm(prompts: list[str], beam: int) -> None:
        search = {"beam": beam} if beam > 1 else {"temperature": 0}
        ours.generate(prompts, **lengths, **search)

    def with_transformers(prompts: list[str], beam: int) -> None:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        tokenizer.batch_decode(
            theirs.generate(**inputs, **lengths, num_beams=beam, do_sample=False)
        )

    for batch, beam in ((1, 1), (32, 1), (1, 5)):
        rates = {with_xlm: [], with_transformers: []}
        for _ in range(bench.rounds + 1):
            for decode, by_round in rates.items():
                began = time.perf_counter()
                decode(lines[:batch], beam)
                by_round.append(batch * _NEW / (time.perf_counter() - began))
        our_rates = rates[with_xlm][1:]  # the first round warms up
        their_rates = rates[with_transformers][1:]
        row(batch, beam, f"{statistics.median(our_rates):,.0f}", ratios(our_rates, their_rates))


@torch.no_grad()
def _differences(model: xlm.Model, folder: Path, lines: list[str]) -> tuple[int, float]:
    """How many lines get other ids from the export, and the largest difference of a logit."""
    (task,) = model.tasks.values()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    theirs = getattr(transformers, kind).from_pretrained(folder)
    largest = 0.0
    rows = tokenizer(lines, add_special_tokens=False).input_ids
    for start in range(0, len(lines), 32):
        inputs = tokenizer(lines[start : start + 32], padding=True, return_tensors="pt")
        gaps = (task(inputs.input_ids) - theirs(**inputs).logits).abs().amax(-1)
        largest = max(largest, float(gaps[inputs.attention_mask.bool()].max()))
    wrong = 0
    for line, ids in zip(lines, rows, strict=True):
        if ids != model.tokenizer.encode(line):
            wrong += 1
    return wrong, largest


def exports(bench: Bench) -> None:
    table(
        "Exports of `tiny`, trained on three of Tatoeba's pairs, on all of its lines",
        ["Task", "Lines", "With other ids", "Largest difference of a logit"],
    )
    lines = []
    for path in sorted((bench.data / "tatoeba").glob("tatoeba.*")):
        lines += [line for line in path.read_text("utf-8").split("\n") if line]
    lines.sort(key=lambda line: len(line.encode()))
    stem = bench.data / "tatoeba" / "tatoeba"
    pairs = [f"{n},eng={stem}.{n}-eng.{n},{stem}.{n}-eng.eng" for n in ("deu", "rus", "cmn")]
    for task in ("causal", "masked", "translation"):
        flags = bench.flags("multi30k", task=task, train=pairs, valid=None, **fixed_preset("tiny"))
        model = xlm.train(**flags, max_update=100, overwrite=True)
        wrong, largest = _differences(model, model.export(bench.scratch / task), lines)
        row(task, f"{len(lines):,}", wrong, f"{largest:.1e}")


MEASURES = {measure.__name__: measure for measure in (exports, decoding, trimming, fine_tuning)}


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

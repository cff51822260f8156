"""Decoding speed beside transformers and CTranslate2, on the same weights and prompts."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.pool import Pool
from pathlib import Path

import torch

from benchmarks.command import ratios, row, table
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import Bench
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.huggingface.convert import to_hf_weights
from xlm.huggingface.families import FAMILIES
from xlm.nn.transformer import Transformer
from xlm.tasks.model_config import transformer_config
from xlm.training.resolve import UserOptions, resolve

# The prompt and the new tokens together fit the context of `tiny`.
_PROMPT = 16
_NEW = 48
_EOS = 3
_FIRST_WORD = 6  # The ids below it are special tokens.
_CASES = ((1, 1), (64, 1), (256, 1), (1, 5), (32, 5))  # prompts, beam

Decode = Callable[[list[list[int]], int], list[list[int]]]  # prompts and a beam, to the new ids
Contender = Callable[[Path], Decode]  # loads the model in a folder


def _transformer(preset: str) -> Transformer:
    options = resolve(UserOptions.read(fixed_preset(preset)), init=None, fitted={})
    torch.manual_seed(0)
    transformer = Transformer(transformer_config(options, options.vocab_size, 1)).eval()
    for weight in transformer.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.1)
    return transformer


def _save_llama(preset: str, folder: Path) -> None:
    import transformers
    from tokenizers import Tokenizer, models

    from benchmarks.speed import peer

    ours = _transformer(preset)
    llama = peer.build("Llama", vars(ours.config), {"bptt_len": _PROMPT + _NEW})
    weights = to_hf_weights(ours.state_dict(), FAMILIES["llama"])
    llama.load_state_dict(weights | {"lm_head.weight": ours.output_weight})
    transformers.logging.disable_progress_bar()
    llama.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(ours.config.vocab_size)}, "0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="0", bos_token="2", eos_token=str(_EOS)
    ).save_pretrained(folder)


@functools.cache
def _with_xlm(folder: Path) -> Decode:
    ours = _transformer(folder.name)

    def decode(prompts: list[list[int]], beam: int) -> list[list[int]]:
        search = Search(_EOS, min_new=_NEW, beam=beam if beam > 1 else 0)
        outputs = generate(ours, [Prompt(ids, _NEW) for ids in prompts], search, len(prompts))
        return [hypotheses[0].ids for hypotheses in outputs]

    return decode


@functools.cache
def _with_transformers(folder: Path) -> Decode:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def decode(prompts: list[list[int]], beam: int) -> list[list[int]]:
        written = model.generate(
            torch.tensor(prompts),
            num_beams=beam,
            do_sample=False,
            use_cache=True,
            min_new_tokens=_NEW,
            max_new_tokens=_NEW,
        )
        return written[:, _PROMPT:].tolist()

    return decode


@functools.cache
def _with_ctranslate2(folder: Path) -> Decode:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(str(folder)).convert(f"{folder}.ct2")
    generator = ctranslate2.Generator(
        converted, compute_type="float32", intra_threads=torch.get_num_threads()
    )

    def decode(prompts: list[list[int]], beam: int) -> list[list[int]]:
        results = generator.generate_batch(
            [[str(i) for i in ids] for ids in prompts],
            beam_size=beam,
            min_length=_NEW,
            max_length=_NEW,
            include_prompt_in_result=False,
        )
        return [result.sequences_ids[0] for result in results]

    return decode


def _timed(
    contender: Contender, folder: Path, prompts: list[list[int]], beam: int
) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the ids written."""
    decode = contender(folder)
    time.sleep(0.3)  # The last contender's threads spin for a while.
    with torch.inference_mode():
        written = decode(prompts, beam)
        began = time.perf_counter()
        tokens = 0
        while time.perf_counter() - began < 0.5:
            tokens += sum(len(ids) for ids in decode(prompts, beam))
    return tokens / (time.perf_counter() - began), written


def _compare(
    workers: dict[Contender, Pool], folder: Path, prompts: list[list[int]], beam: int, rounds: int
) -> None:
    """Time the contenders in turn, and print one row of the table."""
    rates: dict[Contender, list[float]] = {contender: [] for contender in workers}
    outputs = {}
    for _ in range(rounds):
        for contender, worker in workers.items():
            rate, outputs[contender] = worker.apply(_timed, (contender, folder, prompts, beam))
            rates[contender].append(rate)

    output_pairs = zip(outputs[_with_xlm], outputs[_with_transformers], strict=True)
    equal = [ours for ours, theirs in output_pairs if ours == theirs]
    row(
        f"`{folder.name}`",
        len(prompts),
        beam,
        f"{statistics.median(rates[_with_xlm]):,.0f}",
        ratios(rates[_with_xlm], rates[_with_transformers]),
        ratios(rates[_with_xlm], rates[_with_ctranslate2]),
        f"{len(equal)} of {len(prompts)}",
    )


def decoding(bench: Bench) -> None:
    table(
        f"Decoding tokens/s in float32: {_NEW} new tokens after {_PROMPT}",
        [
            "Preset",
            "Batch",
            "Beam",
            "xlm",
            "Against transformers",
            "Against CTranslate2",
            "Outputs equal to transformers'",
        ],
    )
    with ExitStack() as stack:
        # A process each: in a shared one, the libraries' thread pools slow one another.
        workers: dict[Contender, Pool] = {}
        for contender in (_with_xlm, _with_transformers, _with_ctranslate2):
            workers[contender] = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
        for preset in ("tiny", "small"):
            folder = bench.scratch / preset
            _save_llama(preset, folder)
            vocab_size = _transformer(preset).config.vocab_size
            for batch, beam in _CASES:
                prompts = torch.randint(_FIRST_WORD, vocab_size, (batch, _PROMPT)).tolist()
                _compare(workers, folder, prompts, beam, bench.rounds)

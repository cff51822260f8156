"""Decoding speed beside transformers and CTranslate2, on the same weights and prompts."""

import functools
import multiprocessing
import operator
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.command import row, spread, table
from benchmarks.speed.bench import Bench
from xlm.config.resolve import UserOptions, for_new_run
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.huggingface.convert import to_theirs
from xlm.huggingface.families import FAMILIES
from xlm.nn.transformer import Transformer
from xlm.tasks.base import transformer_config

_PROMPT, _NEW, _EOS = 16, 48, 3  # together they fit the context of `tiny`
_CASES = ((1, 1), (32, 1), (256, 1), (1, 5), (32, 5))  # prompts, beam

Decode = Callable[[list[list[int]], int], list[list[int]]]  # prompts and a beam, to the new ids


def _transformer(preset: str) -> Transformer:
    options = for_new_run(UserOptions.read({"preset": preset}))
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
    weights = to_theirs(ours.state_dict(), FAMILIES["llama"])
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
        found = generate(ours, [Prompt(ids, _NEW) for ids in prompts], search, len(prompts))
        return [hypotheses[0].ids for hypotheses in found]

    return decode


@functools.cache
def _with_transformers(folder: Path) -> Decode:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def decode(prompts: list[list[int]], beam: int) -> list[list[int]]:
        written = model.generate(
            torch.tensor(prompts), num_beams=beam, do_sample=False, use_cache=True,
            min_new_tokens=_NEW, max_new_tokens=_NEW,
        )  # fmt: skip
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
            [[str(i) for i in ids] for ids in prompts], beam_size=beam,
            min_length=_NEW, max_length=_NEW, include_prompt_in_result=False,
        )  # fmt: skip
        return [result.sequences_ids[0] for result in results]

    return decode


def _timed(
    contender: Callable[[Path], Decode], folder: Path, prompts: list[list[int]], beam: int
) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the ids written."""
    decode = contender(folder)
    time.sleep(0.3)  # the last contender's threads spin for a while
    with torch.inference_mode():
        written = decode(prompts, beam)
        began, tokens = time.perf_counter(), 0
        while time.perf_counter() - began < 0.5:
            tokens += sum(map(len, decode(prompts, beam)))
    return tokens / (time.perf_counter() - began), written


def decoding(bench: Bench) -> None:
    table(
        f"Decoding tokens/s in float32: {_NEW} new tokens after {_PROMPT}",
        "Preset", "Batch", "Beam", "xlm", "Against transformers", "Against CTranslate2",
        "Outputs equal to transformers'",
    )  # fmt: skip
    with ExitStack() as stack:
        # A process each: in a shared one, the libraries' thread pools slow one another.
        workers = {
            contender: stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
            for contender in (_with_xlm, _with_transformers, _with_ctranslate2)
        }
        for preset in ("tiny", "small"):
            _save_llama(preset, folder := bench.scratch / preset)
            vocab_size = for_new_run(UserOptions.read({"preset": preset})).vocab_size
            for batch, beam in _CASES:
                case = (folder, torch.randint(6, vocab_size, (batch, _PROMPT)).tolist(), beam)
                rounds = [
                    [worker.apply(_timed, (each, *case)) for each, worker in workers.items()]
                    for _ in range(bench.rounds)
                ]
                own, *peers = zip(*([rate for rate, _ in each] for each in rounds), strict=True)
                (_, ours), (_, theirs), _ = rounds[0]
                row(
                    f"`{preset}`", batch, beam, f"{statistics.median(own):,.0f}",
                    *(spread(list(map(operator.truediv, own, peer)), ".2f") for peer in peers),
                    f"{sum(map(operator.eq, ours, theirs))} of {batch}",
                )  # fmt: skip

"""Decoding speed beside transformers and CTranslate2, on the same weights and prompts."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.speed import peer
from benchmarks.speed.bench import Bench, row, spread, table
from xlm.config.layers import for_new_run
from xlm.inference.decoder import Prompt, Search
from xlm.inference.writing import write
from xlm.nn.transformer import Transformer
from xlm.tasks.base import transformer_config

_PROMPT, _NEW, _EOS = 16, 48, 3  # together they fit the context of `tiny`
_CASES = ((1, 1), (32, 1), (1, 5), (32, 5))  # prompts, beam
_LLAMA_NAMES = {
    "embedding.": "embed_tokens.",
    "blocks.": "layers.",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    **{f"attention.{n}": f"self_attn.{n[0]}_proj" for n in ("query", "key", "value", "output")},
    **{f"feed_forward.{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
}

Decode = Callable[[list[list[int]], int], list[list[int]]]  # prompts and a beam, to the new ids


def _contenders(preset: str, folder: Path) -> tuple[int, dict[str, Decode]]:
    options = for_new_run({"preset": preset})
    torch.manual_seed(0)
    ours = Transformer(transformer_config(options, options.vocab_size, 1)).eval()
    for weight in ours.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.1)
    weights = {}
    for name, weight in ours.state_dict().items():
        for old, new in _LLAMA_NAMES.items():
            name = name.replace(old, new)
        weights[name] = weight
    llama = peer.build("Llama", vars(ours.config), options.to_dict()).eval()
    llama.model.load_state_dict(weights)
    llama.save_pretrained(folder / "llama")
    words = Tokenizer(models.WordLevel({str(i): i for i in range(options.vocab_size)}, "0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="0", bos_token="2", eos_token=str(_EOS)
    ).save_pretrained(folder / "llama")
    ctranslate2.converters.TransformersConverter(str(folder / "llama")).convert(str(folder / "ct2"))
    generator = ctranslate2.Generator(
        str(folder / "ct2"), compute_type="float32", intra_threads=torch.get_num_threads()
    )

    def with_xlm(prompts: list[list[int]], beam: int) -> list[list[int]]:
        search = Search(_EOS, min_new=_NEW, beam=beam if beam > 1 else 0)
        found = write(ours, [Prompt(ids, _NEW) for ids in prompts], search, len(prompts))
        return [hypotheses[0].ids for hypotheses in found]

    def with_transformers(prompts: list[list[int]], beam: int) -> list[list[int]]:
        written = llama.generate(
            torch.tensor(prompts), num_beams=beam, do_sample=False, use_cache=True,
            min_new_tokens=_NEW, max_new_tokens=_NEW,
        )  # fmt: skip
        return written[:, _PROMPT:].tolist()

    def with_ctranslate2(prompts: list[list[int]], beam: int) -> list[list[int]]:
        results = generator.generate_batch(
            [[str(i) for i in ids] for ids in prompts], beam_size=beam,
            min_length=_NEW, max_length=_NEW, include_prompt_in_result=False,
        )  # fmt: skip
        return [result.sequences_ids[0] for result in results]

    contenders = {"xlm": with_xlm, "transformers": with_transformers, "ct2": with_ctranslate2}
    return options.vocab_size, contenders


def _tokens_per_second(decode: Decode, prompts: list[list[int]], beam: int) -> float:
    time.sleep(0.3)  # the last contender's threads spin for a while
    began, tokens = time.perf_counter(), 0
    while time.perf_counter() - began < 0.5:
        tokens += sum(map(len, decode(prompts, beam)))
    return tokens / (time.perf_counter() - began)


def decoding(bench: Bench) -> None:
    transformers.logging.disable_progress_bar()
    table(
        f"Decoding tokens/s in float32: {_NEW} new tokens after {_PROMPT}",
        "Preset", "Batch", "Beam", "xlm", "Against transformers", "Against CTranslate2",
        "Outputs equal to transformers'",
    )  # fmt: skip
    for preset in ("tiny", "small"):
        vocab_size, contenders = _contenders(preset, bench.scratch / preset)
        for batch, beam in _CASES:
            prompts = torch.randint(6, vocab_size, (batch, _PROMPT)).tolist()
            rates = {name: [] for name in contenders}
            with torch.inference_mode():
                ours, theirs, _ = (decode(prompts, beam) for decode in contenders.values())
                for _ in range(bench.rounds):
                    for name, decode in contenders.items():
                        rates[name].append(_tokens_per_second(decode, prompts, beam))
            own = rates.pop("xlm")
            ratios = ([a / b for a, b in zip(own, peer, strict=True)] for peer in rates.values())
            row(
                f"`{preset}`", batch, beam, f"{statistics.median(own):,.0f}",
                *(spread(each, ".2f") for each in ratios),
                f"{sum(map(list.__eq__, ours, theirs))} of {batch}",
            )  # fmt: skip

"""--teacher: sequence-level knowledge distillation (Kim and Rush, 2016)."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeVar

from xlm.checkpoint import Checkpoint
from xlm.config import GenerateOptions, TrainOptions
from xlm.data.blocks import Block
from xlm.data.cache import Cache
from xlm.data.formats import Source
from xlm.dispatch import Answer, Seeder, TaskFinder, at_each_temperature
from xlm.errors import DataError, OptionError
from xlm.nn.device import pick_device
from xlm.tasks.batch import Output, Request
from xlm.tasks.translation import directions_of
from xlm.textfile import content_digest

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK_SIZE = 512  # prompts in one cache entry, which is the most that an interruption can lose


class Teacher:
    """Replaces the training targets by a teacher model's outputs, which are cached."""

    def __init__(self, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> None:
        self._options, self._cache = options, Cache(options.cache_dir)
        self._checkpoint = Checkpoint.find(str(options.teacher))
        self._directions = directions_of(options, pairs)
        if any(direction[::-1] in self._directions for direction in self._directions):
            raise OptionError("--teacher rewrites one side of a pair. Say which with --directions.")
        self.digest = json.dumps([content_digest(self._checkpoint.path), self._directions])
        self._written = 0

    @cached_property
    def _finder(self) -> TaskFinder:
        """The teacher's tasks. They are loaded only if an output is not in the cache."""
        network = self._checkpoint.network().to(pick_device(self._options.device)).eval()
        return TaskFinder(network.by_name, self._checkpoint.path)

    def _translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self._finder.translator().translate(requests, options)

    def _write_targets(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self._finder.prompted().write_targets(requests, options)

    def rewrite(self, source: Source, block: Block) -> Block:
        if source.format.layout:
            return source.format.distill(source, block, partial(self._write, self._write_targets))
        for origin, target in self._directions:
            if {origin, target} <= {*source.languages}:
                first, second = map(source.languages.index, (origin, target))
                decoding = GenerateOptions(lang=origin, to=target)
                # Skip sources longer than the teacher was trained on, which it might refuse.
                trained, encode = self._checkpoint.options, self._checkpoint.tokenizer.encode
                longest = max(trained.src_maxlen, trained.tgt_maxlen)
                texts = [t if len(encode(t)) <= longest else "" for t in block.sides[first]]
                written = self._write(self._translate, texts, decoding, lambda output: output.text)
                sides = list(block.sides)
                pairs = zip(written, sides[second], strict=True)
                sides[second] = [gold and (new or gold) for new, gold in pairs]
                block = dataclasses.replace(block, sides=sides)
        return block

    def _write(
        self,
        answer: Answer,
        prompts: Sequence[str],
        decoding: GenerateOptions,
        extract: Callable[[Output], T],
    ) -> list[T]:
        def decode(some: Sequence[str]) -> list[T]:
            try:
                answers = at_each_temperature(
                    answer, Seeder(decoding.seed).requests(some), [decoding]
                )
                written = [extract(output) for (output,) in answers]
            except DataError as error:
                raise DataError(f"the teacher cannot read the training data: {error}") from None
            self._written += len(some)
            log.info("The teacher has written %s targets", f"{self._written:,}")
            return written

        outputs = []
        for start in range(0, len(prompts), _CHUNK_SIZE):
            some = prompts[start : start + _CHUNK_SIZE]
            outputs += self._cache.json(
                "taught", [self.digest, decoding.to, some], partial(decode, some)
            )
        return outputs

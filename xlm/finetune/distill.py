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
from xlm.data.formats import Source
from xlm.data.text_files import cache_of
from xlm.dispatch import Answer, Seeder, TaskFinder, at_each_temperature
from xlm.errors import DataError, OptionError
from xlm.nn.device import pick_device
from xlm.tasks.batch import Output, Request
from xlm.tasks.translation import directions_of
from xlm.textfile import content_digest

log = logging.getLogger(__name__)

Target = TypeVar("Target")  # what is kept of an output; the cache stores it as JSON

_CHUNK_SIZE = 512  # prompts in one cache entry, which is the most that an interruption can lose


class Teacher:
    """Replaces the training targets by a teacher model's outputs, which are cached."""

    def __init__(self, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> None:
        self._device = options.device
        self._cache = cache_of(options)
        self._checkpoint = Checkpoint.find(str(options.teacher))
        self._directions = directions_of(options, pairs)
        for source_language, target_language in self._directions:
            if (target_language, source_language) in self._directions:
                raise OptionError(
                    "--teacher rewrites one side of a pair. Say which with --directions."
                )
        # This identifies what the teacher writes, for the cache and for resuming.
        self.digest = json.dumps([content_digest(self._checkpoint.path), self._directions])
        self._targets_written = 0

    def rewrite(self, source: Source, block: Block) -> Block:
        """Return the block with the teacher's targets in place of the data's."""
        if source.format.layout:  # Only a format of records knows where its targets are.
            write = partial(self._cached_targets, self._complete_records)
            return source.format.distill(source, block, write)
        for direction in self._directions:
            if set(direction).issubset(source.languages):
                block = self._retranslate(block, source.languages, direction)
        return block

    def _retranslate(
        self, block: Block, languages: Sequence[str], direction: tuple[str, str]
    ) -> Block:
        source_language, target_language = direction
        source_side = languages.index(source_language)
        target_side = languages.index(target_language)
        prompts = list(block.sides[source_side])
        options = GenerateOptions(lang=source_language, to=target_language)
        translations = self._cached_targets(
            self._translate, prompts, options, extract=lambda output: output.text
        )

        targets = []
        for reference, translation in zip(block.sides[target_side], translations, strict=True):
            # A row without a reference is no pair, and does not become one.
            if reference and translation:
                targets.append(translation)
            else:
                targets.append(reference)
        sides = list(block.sides)
        sides[target_side] = targets
        return dataclasses.replace(block, sides=sides)

    def _cached_targets(
        self,
        answer: Answer,
        prompts: Sequence[str],
        options: GenerateOptions,
        extract: Callable[[Output], Target],
    ) -> list[Target]:
        """Return what `extract` takes from the answer to each prompt."""
        targets: list[Target] = []
        for start in range(0, len(prompts), _CHUNK_SIZE):
            chunk = prompts[start : start + _CHUNK_SIZE]
            decode = partial(self._decode_targets, answer, chunk, options, extract)
            targets += self._cache.json("taught", [self.digest, options.to, chunk], decode)
        return targets

    def _decode_targets(
        self,
        answer: Answer,
        prompts: Sequence[str],
        options: GenerateOptions,
        extract: Callable[[Output], Target],
    ) -> list[Target]:
        try:
            requests = Seeder(options.seed).requests(prompts)
            answers = at_each_temperature(answer, requests, [options])
        except DataError as error:
            raise DataError(f"the teacher cannot read the training data: {error}") from None
        self._targets_written += len(prompts)
        log.info("The teacher has written %s targets", f"{self._targets_written:,}")
        return [extract(output) for (output,) in answers]

    # The teacher's model is built only when an output is not in the cache.

    @cached_property
    def _tasks(self) -> TaskFinder:
        network = self._checkpoint.network().to(pick_device(self._device)).eval()
        return TaskFinder(network.by_name, self._checkpoint.path)

    def _translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self._tasks.translator().translate(requests, options)

    def _complete_records(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self._tasks.prompted().write_targets(requests, options)

"""--teacher: training on the targets that another model writes (Kim and Rush, 2016)."""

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
from xlm.data.files import content_digest
from xlm.data.sources import Source
from xlm.errors import CheckpointError, DataError, OptionError
from xlm.nn.device import pick_device
from xlm.responder import Responder
from xlm.tasks.batch import Output
from xlm.tasks.network import Network
from xlm.tasks.prompted import WRITE
from xlm.tasks.translation import TRANSLATE, directions_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE = 512  # prompts in one cache entry, which is the most that a kill can lose


class Teacher:
    def __init__(self, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> None:
        self._options, self._cache = options, Cache(options.cache_dir)
        self._checkpoint = Checkpoint.find(str(options.teacher))
        self._directions = directions_of(options, pairs)
        if any(direction[::-1] in self._directions for direction in self._directions):
            raise OptionError("--teacher rewrites one side of a pair. Say which with --directions.")
        self.digest = json.dumps([content_digest(self._checkpoint.path), self._directions])
        self._written = 0

    @cached_property
    def _network(self) -> Network:
        return self._checkpoint.network().to(pick_device(self._options.device)).eval()

    def rewrite(self, source: Source, block: Block) -> Block:
        if source.template and len(block):
            return self._records(block, [field.name[0] for field in source.template.targets])
        for origin, target in self._directions:
            if {origin, target} <= {*source.languages}:
                first, second = map(source.languages.index, (origin, target))
                how = GenerateOptions(lang=origin, to=target)
                # What training drops for its length, the teacher might refuse.
                longest = max(
                    self._checkpoint.options.src_maxlen, self._checkpoint.options.tgt_maxlen
                )
                encode = self._checkpoint.tokenizer.encode
                texts = [
                    text if len(encode(text)) <= longest else "" for text in block.sides[first]
                ]
                written = self._write(texts, TRANSLATE, how, lambda output: output.text)
                sides = list(block.sides)
                sides[second] = [
                    gold and (new or gold) for new, gold in zip(written, sides[second], strict=True)
                ]
                block = dataclasses.replace(block, sides=sides)
        return block

    def _records(self, block: Block, names: list[str]) -> Block:
        """Several references become one. Where the teacher writes nothing, the first stays."""
        cases = [None, *(case for case, _ in block.examples)]
        block = block.select([row for row in range(len(block)) if cases[row + 1] is not cases[row]])
        prompts = [json.dumps(case.question.record) for case, _ in block.examples]
        written = self._write(
            prompts,
            WRITE,
            GenerateOptions(seed=0),
            lambda output: [*output.details["fields"].values()],
        )
        if len(written[0]) != len(names):
            raise CheckpointError(f"the teacher does not write the template's {', '.join(names)}.")
        pairs = zip(block.examples, written, strict=True)
        examples = [(case, tuple(new) if all(new) else gold) for (case, gold), new in pairs]
        targets = [" ".join(case.question.to_model(reference)) for case, reference in examples]
        return dataclasses.replace(block, examples=examples, sides=[block.sides[0], targets])

    def _write(
        self,
        prompts: Sequence[str],
        job: str,
        how: GenerateOptions,
        kept: Callable[[Output], T],
    ) -> list[T]:
        def decode(some: Sequence[str]) -> list[T]:
            respond = Responder(self._network.by_name, self._checkpoint.path, [how], job)
            try:
                written = [kept(output) for (output,) in respond(some)]
            except DataError as error:
                raise DataError(f"the teacher cannot read the training data: {error}") from None
            self._written += len(some)
            log.info("The teacher has written %s targets", f"{self._written:,}")
            return written

        chunks = (prompts[start : start + _AT_ONCE] for start in range(0, len(prompts), _AT_ONCE))
        return [
            each
            for some in chunks
            for each in self._cache.json(
                "taught", [self.digest, how.to, some], partial(decode, some)
            )
        ]

"""The quick checks of `xlm check`, as warnings before a run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from xlm.data.cache import Cache
from xlm.data.sources import Source
from xlm.inspection import Inspection
from xlm.inspection.check import Problem


def screen(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> list[str]:
    def inspect() -> list[Any]:
        inspection = Inspection(quick=True)
        inspection.read(train, valid)
        return [
            [name.rpartition("/")[2], dataclasses.asdict(problem)]
            for name, problems in inspection.problems().items()
            for problem in problems
            if problem.count and problem.key != "blank_sides"  # the header counts those
        ]

    digests = [[source.digest for source in sources] for sources in (train, valid)]
    files = [str(path) for source in (*valid, *train) for path in source.paths]
    return [
        f"{language}: {Problem(**problem).describe(files)}"
        for language, problem in cache.json("checks", digests, inspect)
    ]

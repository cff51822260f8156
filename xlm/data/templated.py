"""The cache of a source's records as ids: prompts, their tags, and targets."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm.data.blocks import Block
from xlm.data.prompting import Prompting
from xlm.data.spans import Spans, mapped

_PARTS = ("train", "held")
_TYPE = np.dtype("<i4")
_SAMPLES = 20


@dataclass(frozen=True)
class Templated:
    prompts: Spans
    targets: Spans
    tags: list[Spans]  # as long as the prompts
    cut: Counter[str]  # how many prompts and targets were
    samples: list[tuple[str, str]]  # of the first records, as JSON, with a reference


def write_templated(
    folder: Path, splits: Iterable[tuple[Block, Block]], prompting: Prompting
) -> None:
    streams = [
        "targets",
        "prompts",
        *(f"tag{n}" for n in range(len(prompting.template.tag_values))),
    ]
    cut: dict[str, Counter[str]] = {part: Counter() for part in _PARTS}
    samples: dict[str, dict[str, str]] = {part: {} for part in _PARTS}
    with ExitStack() as stack:
        names = [f"{part}.{stream}" for part in _PARTS for stream in (*streams, "lengths")]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for part, block in (each for split in splits for each in zip(_PARTS, split, strict=True)):
            earlier = None
            for case, reference in block.examples:
                if case is not earlier:
                    (prompt, is_cut), earlier = prompting.prompt(case.question), case
                    if len(samples[part]) < _SAMPLES:
                        samples[part].setdefault(case.question.to_json(), reference[0])
                target, target_is_cut = prompting.target(case.question, reference)
                cut[part].update({"prompt": int(is_cut), "target": int(target_is_cut)})
                rows = [target, *prompt, [len(target), len(prompt[0])]]
                for stream, ids in zip((*streams, "lengths"), rows, strict=True):
                    files[f"{part}.{stream}"].write(np.array(ids, _TYPE).tobytes())
    (folder / "summary.json").write_bytes(json.dumps({"cut": cut, "samples": samples}).encode())


def read_templated(folder: Path, part: str, tags: int) -> Templated:
    summary = json.loads((folder / "summary.json").read_bytes())
    lengths = mapped(folder / f"{part}.lengths", _TYPE).reshape(-1, 2)

    def spans(stream: str) -> Spans:
        own = lengths[:, int(stream != "targets")]
        return Spans.tiling([mapped(folder / f"{part}.{stream}", _TYPE)], own)

    return Templated(
        spans("prompts"),
        spans("targets"),
        [spans(f"tag{n}") for n in range(tags)],
        +Counter(summary["cut"][part]),
        list(summary["samples"][part].items()),
    )

"""What --preset auto chooses for --task translation, apart from the sizes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from xlm.data.formats import Source
from xlm.tasks.translation import directions_of
from xlm.training.loader import Data

_MOST_CALIBRATED = 24  # directions; each takes some seconds


def shares(sources: Sequence[Source], back_translates: bool) -> dict[str, float]:
    """Favour the direction that is named first, unless the data asks for both."""
    named = {source.languages for source in sources}
    is_multiway = any(len(languages) > 2 for languages in named)
    has_source_text = any(len(languages) == 2 and languages[:1] in named for languages in named)
    if is_multiway or (back_translates and has_source_text):
        return {"translate_share": 0.9}
    return {"translate_share": 0.9, "reverse_share": 0.3}


def has_unpaired_direction(sources: Sequence[Source]) -> bool:
    """Whether back-translation alone teaches some direction."""
    plain = {source.languages[0] for source in sources if len(source.languages) == 1}
    paired = [{*source.languages} for source in sources if len(source.languages) > 1]
    wanted = map(set, itertools.combinations_with_replacement(plain, 2))
    return not all(any(both <= languages for languages in paired) for both in wanted)


def selecting(data: Data, flags: Mapping[str, Any]) -> Data:
    """Choose a translator by chrF: its loss turns long before its translations get worse."""
    options = data.options
    longest = max(options.src_maxlen, options.tgt_maxlen)
    directions = directions_of(options, data.languages.pairs)
    sources = (source for each in directions for source, _ in data.valid.pair_texts(*each))
    if not any(len(data.tokenizer.encode(source)) <= longest for source in sources):
        return data
    chosen: dict[str, Any] = {"best_metric": "valid/chrf"}
    chosen["calibrate"] = len(directions) <= _MOST_CALIBRATED
    chosen = {name: value for name, value in chosen.items() if name not in flags}
    return dataclasses.replace(data, options=dataclasses.replace(options, **chosen))

"""The file of `xlm evaluate --output`."""

import json
import logging
from collections.abc import Mapping

from xlm.config.inference import ScoredRows
from xlm.errors import OptionError
from xlm.tsv import as_table

log = logging.getLogger(__name__)

_DELIMITERS = {".tsv": "\t", ".csv": ","}


def as_file(rows_by_subject: Mapping[str, ScoredRows], name: str) -> str:
    """Return the text of the file `name`, whose suffix chooses its format."""
    if not rows_by_subject:
        raise OptionError(
            "--output keeps translations, labels, tags or targets, and these scores needed none. "
            "`xlm score` writes each line's log-probability."
        )
    suffix = "." + name.rpartition(".")[2].lower()
    if suffix != ".jsonl" and suffix not in _DELIMITERS:
        first, *others = rows_by_subject
        if others:
            log.warning("%s has only %s. A .tsv, .csv or .jsonl file would have all.", name, first)
        outputs = rows_by_subject[first].outputs
        return "".join(" ".join(output.splitlines()) + "\n" for output in outputs)

    lines = []
    table = [["subject", "input", "output", "reference"]]
    for subject, rows in rows_by_subject.items():
        for texts, output, references in zip(
            rows.inputs, rows.outputs, rows.references, strict=True
        ):
            # A pair is written as `generate` takes it.
            row = {"subject": subject, "input": "\t".join(texts), "output": output}
            lines.append(json.dumps(row | {"references": references}, ensure_ascii=False) + "\n")
            table.append([subject, "<TAB>".join(texts), output, references[0]])
    return "".join(lines) if suffix == ".jsonl" else as_table(table, _DELIMITERS[suffix])

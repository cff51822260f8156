"""Records as the reader's blocks."""

from collections.abc import Iterable, Iterator

from xlm.data.blocks import Block, refuse_bad_rows
from xlm.data.findings import Findings
from xlm.data.record_files import RecordRow
from xlm.data.records import Case, RecordError, Reference, cases_of
from xlm.data.sources import Source

_BLOCK_EXAMPLES = 2048


def record_blocks(
    source: Source, rows: Iterable[RecordRow], file: int, findings: Findings
) -> Iterator[Block]:
    """A row for each reference of each case."""
    assert source.template
    waiting: list[tuple[int, str, str, tuple[Case, Reference], str]] = []

    def block() -> Block:
        lines, prompts, targets, examples, keys = zip(*waiting, strict=True)
        whole = [True] * len(lines)
        return Block(
            file,
            lines,
            [prompts, targets],
            whole,
            whole,
            (),
            examples,
            () if source.pairs else keys,
        )

    good, bad, first_bad = 0, 0, ""
    for number, line, record in rows:
        try:
            if isinstance(record, str):
                raise RecordError(record)
            cases = cases_of(source.template, record)
        except RecordError as fault:
            findings.drop_row(f"the record {fault}", file, number, line)
            bad, first_bad = bad + 1, first_bad or f"line {number} (the record {fault})"
            if bad > max(1000, good):
                break
            continue
        good, key = good + 1, cases[-1].question.key
        for case in cases:
            question, references = case.question, case.references
            waiting += [
                (number, question.text, " ".join(question.to_model(r)), (case, r), key)
                for r in references
            ]
        if len(waiting) >= _BLOCK_EXAMPLES:
            yield block()
            waiting = []
    refuse_bad_rows(
        source.paths[file], good, bad, first_bad, "Repair them, or name the fields with --columns."
    )
    if waiting:
        yield block()

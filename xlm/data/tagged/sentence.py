"""What every reader of tagged words gives. A reader follows its layout, and guesses nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from xlm.data.layout import FileLayout


@dataclass
class Sentence:
    words: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # as written; "" where the file has none
    line_numbers: list[int] = field(default_factory=list)  # each word's, from 1
    # By number, with the comments before the sentence and the blank lines after it.
    lines: dict[int, str] = field(default_factory=dict)
    # What is wrong with a line, by its number. A word on such a line has no tag to trust.
    faults: dict[int, str] = field(default_factory=dict)
    nested_spans: int = 0  # those that have no tags, since a longer span has their words
    is_annotated: bool = True  # false if its annotator has skipped or rejected it
    raw_text: str = ""  # if the file has it, and not only the words

    def add(self, word: str, tag: str, line_number: int) -> None:
        self.words.append(word)
        self.tags.append(tag)
        self.line_numbers.append(line_number)

    @property
    def text(self) -> str:
        """The sentence on one line."""
        return " ".join((self.raw_text or " ".join(self.words)).split())


class TaggedFile:
    """The base class of the readers."""

    # `Source.digest` hashes this, and checkpoints store that hash: never change one.
    stored_name: ClassVar[str]

    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.path = path
        self.layout = layout

    def sentences(self) -> Iterator[Sentence]:
        raise NotImplementedError

    def with_tags(self, sentence: Sentence, tags: Sequence[str]) -> str:
        """Return the output for a sentence with `tags`."""
        return " ".join(tags) + "\n"

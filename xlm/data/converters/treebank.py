"""CoNLL-U as text. The tagger reads its columns itself."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import conllu
from conllu.parser import parse_sentences, parse_token_and_metadata

from xlm.data.converters.rows import one_line
from xlm.errors import DataError


def conllu_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a treebank's sentences as text."""
    lines: Any = itertools.chain.from_iterable(io.StringIO(chunk) for chunk in chunks)
    number = 1
    try:
        for written in parse_sentences(lines):
            sentence = parse_token_and_metadata(written)
            yield one_line(sentence.metadata.get("text") or _text_from_tokens(sentence))
            number += 1
    except (conllu.exceptions.ParseException, KeyError) as error:
        raise DataError(f"{path}, sentence {number}: {error}") from None


def _text_from_tokens(sentence: conllu.TokenList) -> str:
    text = ""
    words_covered = 0
    for token in sentence:
        last_word = token["id"]
        # The id 3-4 is a multiword token, which stands for its words. 3.1 is an empty node.
        if isinstance(token["id"], tuple):
            _, separator, last_word = token["id"]
            if separator != "-":
                continue
        if last_word <= words_covered:
            continue
        words_covered = last_word
        text += token["form"]
        misc = token.get("misc") or {}
        if misc.get("SpaceAfter") != "No":
            text += " "
    return text

"""Scores for SPARQL queries. None of them runs a query."""

import re
from collections import Counter
from collections.abc import Sequence

from xlm.errors import require

_TOKEN = re.compile(
    r"""
      <[^<>\s]*>                                # an address
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'     # a string
    | [?$]\w+                                   # a variable
    | \w*:(?:[\w.%-]*[\w%-])?                   # a name with a prefix, which never ends in a dot
    | \w+                                       # a keyword or a number
    | \S
    """,
    re.VERBOSE,
)
# The standard wants `SELECT (COUNT(?x) AS ?n)`. DBpedia's endpoint also takes these two forms, and
# the data sets that were made for it use them.
_COUNT_WITHOUT_NAME = re.compile(
    r"(SELECT\s+(?:DISTINCT\s+)?)(COUNT\s*\([^()]*\))(?!\s*AS\b)", re.IGNORECASE
)
_COUNT_WITHOUT_BRACKETS = re.compile(
    r"(SELECT\s+(?:DISTINCT\s+)?)(COUNT\s*\([^()]*\)\s*AS\s+\?\w+)", re.IGNORECASE
)
_LETTERS_AND_DIGITS = re.compile(r"[^\W_]+")


def canonical(query: str) -> list[str]:
    """Return the query's tokens in a form that is the same for trivial variants of it."""
    tokens: list[str] = []
    variable_numbers: dict[str, int] = {}
    for token in _TOKEN.findall(query):
        if token.startswith(("?", "$")):
            number = variable_numbers.setdefault(token[1:], len(variable_numbers))
            token = f"?{number}"
        elif token.isalpha():
            token = token.upper()  # keywords may be in any case
        elif token == "}" and tokens and tokens[-1] == ".":
            tokens.pop()  # the dot after a group's last triple is optional
        tokens.append(token)
    return tokens


def parses(query: str) -> bool:
    parser = require("rdflib.plugins.sparql.parser", "the score `parses`", "scores")
    query = _COUNT_WITHOUT_BRACKETS.sub(r"\1(\2)", query)
    query = _COUNT_WITHOUT_NAME.sub(r"\1(\2 AS ?_count)", query)
    try:
        parser.parseQuery(query)
    except Exception:  # pyparsing's own, and whatever rdflib's actions raise
        return False
    return True


def token_f1(query: str, reference: str) -> float:
    """Return F1 over lower-cased runs of letters and digits, so that each part of a URI counts."""
    query_tokens = Counter(_LETTERS_AND_DIGITS.findall(query.lower()))
    reference_tokens = Counter(_LETTERS_AND_DIGITS.findall(reference.lower()))
    shared = (query_tokens & reference_tokens).total()
    if shared == 0:
        return 0.0
    return 2 * shared / (query_tokens.total() + reference_tokens.total())


def baseline_query(entities: Sequence[str]) -> str:
    """Return a query made of the gold entities alone, which gives token F1's floor."""
    triples = []
    for entity in entities:
        triples.append(
            f"<http://dbpedia.org/resource/{entity}> <http://dbpedia.org/ontology/> ?uri"
        )
    return f"SELECT DISTINCT ?uri WHERE {{ {' . '.join(triples)} }}"

"""Scores for SPARQL queries. None of them runs a query."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence

from xlm.errors import require

_TOKEN = re.compile(
    r"""<[^<>\s]*> | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'  # an address, or a string
    | [?$]\w+ | \w*:(?:[\w.%-]*[\w%-])?                   # a variable, or a name with a prefix
    | \w+ | \S""",
    re.VERBOSE,
)
# DBpedia's endpoint takes a COUNT with no name for its result.
_BARE_COUNT = re.compile(
    r"(SELECT\s+(?:DISTINCT\s+)?)(COUNT\s*\([^()]*\))(?!\s*AS\b)", re.IGNORECASE
)
_UNBRACKETED = re.compile(
    r"(SELECT\s+(?:DISTINCT\s+)?)(COUNT\s*\([^()]*\)\s*AS\s+\?\w+)", re.IGNORECASE
)


def canonical(query: str) -> list[str]:
    """Return the query's tokens, with variables numbered, keywords upper-cased, no final dots."""
    tokens: list[str] = []
    variables: dict[str, str] = {}
    for token in _TOKEN.findall(query):
        if token[0] in "?$":
            token = variables.setdefault(token[1:], f"?{len(variables)}")
        elif token == "}" and tokens[-1:] == ["."]:
            tokens.pop()
        tokens.append(token.upper() if token.isalpha() else token)
    return tokens


def parses(query: str) -> bool:
    parser = require("rdflib.plugins.sparql.parser", "the score `parses`", "scores")
    standard = _BARE_COUNT.sub(r"\1(\2 AS ?_count)", _UNBRACKETED.sub(r"\1(\2)", query))
    try:
        parser.parseQuery(standard)
    except Exception:  # pyparsing's own, and whatever rdflib's actions raise
        return False
    return True


def token_f1(written: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Return mean token F1 over lower-cased alphanumeric runs, so each part of a URI counts."""

    def f1(first: str, second: str) -> float:
        hyp, ref = (Counter(re.findall(r"[^\W_]+", text.lower())) for text in (first, second))
        return 2 * (hyp & ref).total() / max(1, hyp.total() + ref.total())

    pairs = zip(written, references, strict=True)
    return statistics.fmean(max(f1(query, gold) for gold in golds) for query, golds in pairs)


def skeleton(entities: Sequence[str]) -> str:
    """Return a baseline query made of the gold entities alone, which gives token F1's floor."""
    triples = (
        f"<http://dbpedia.org/resource/{e}> <http://dbpedia.org/ontology/> ?uri" for e in entities
    )
    return f"SELECT DISTINCT ?uri WHERE {{ {' . '.join(triples)} }}"

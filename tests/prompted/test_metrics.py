"""Scores of generated text and of queries, without a model."""

import pytest

from xlm.prompted import sparql
from xlm.prompted.metrics import record_scores


@pytest.mark.parametrize("text", ["The cat's e-mail, no. 7!", "Ёж ест", "नेपाली भाषा", "我喜欢猫。"])
def test_rouge_reads_any_script(text):
    assert record_scores([text, "x"], [[text], ["y"]], ["rouge"])["rouge2"] == 50


def test_queries_match_up_to_their_variables_names():
    gold = sparql.canonical("SELECT ?uri WHERE { ?x dbo:a ?uri . ?x <b> 'C d' . }")
    assert sparql.canonical("select ?a where {?b dbo:a ?a. ?b <b> 'C d'}") == gold
    assert sparql.canonical("SELECT ?x WHERE { ?x dbo:a ?uri . ?x <b> 'C d' }") != gold
    assert sparql.canonical("SELECT ?a WHERE { ?b dbo:A ?a . ?b <b> 'C d' }") != gold


def test_dbpedias_count_parses_and_a_broken_query_does_not():
    assert sparql.parses("SELECT DISTINCT COUNT(?uri) WHERE { ?x dbo:a ?uri }")
    assert sparql.parses("SELECT COUNT(DISTINCT ?uri) AS ?n WHERE { ?x dbo:a ?uri }")
    assert not sparql.parses("SELECT ?uri WHERE { ?x <http://a dbo:b }")


def test_token_f1_takes_the_best_reference_and_has_no_floor_without_entities():
    scores = record_scores(["a/b", ""], [["c", "A b c d"], [""]], ["token_f1"])
    assert scores == {"token_f1": pytest.approx(100 * (2 / 3 + 0) / 2)}

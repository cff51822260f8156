"""Scores mean the same in every script."""

import pytest

import xlm
from tests.support import write
from xlm.metrics.translation import bleu_and_chrf, without_subwords
from xlm.prompted.metrics import record_scores
from xlm.tasks.batch import Output

TEXTS = {
    "Chinese": "我们明天早上去公园散步。",
    "Japanese": "私たちは明日の朝公園を散歩します。",
    "Tibetan": "ང་ཚོ་སང་ཉིན་གླིང་ཁར་འགྲོ།",
    "Thai": "พรุ่งนี้เราจะไปเดินเล่นที่สวน",
    "Khmer": "យើងនឹងទៅដើរលេងនៅសួនច្បារ",
    "Hindi": "हम कल सुबह बाग़ में टहलने जाएँगे।",
}


@pytest.mark.parametrize("script", TEXTS)
def test_an_exact_output_scores_100_whatever_its_language_is_called(models, monkeypatch, script):
    model, text = models["translation"], TEXTS[script]
    monkeypatch.setattr(model.tasks["translation"], "translate", lambda *_: [[Output(text)]])
    scores = model.evaluate(
        "en,de=" + write("a.tsv", f"We walk.\t{text}\n"), metrics="bleu", to="de"
    )
    assert scores["translation/en-de/bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [(TEXTS["Chinese"], "zh"), (TEXTS["Japanese"], "char"), ("He wrote 中 on the wall.", "13a")],
)
def test_the_signature_names_the_tokenizer(text, tokenizer):
    assert f"tok:{tokenizer}|" in bleu_and_chrf([text], [[text]])["bleu_signature"]


@pytest.mark.parametrize("script", TEXTS)
def test_rouge_and_answer_f1_count_parts_of_a_sentence(script):
    text = TEXTS[script]
    metrics = ["rouge", "answer_f1"]
    assert set(record_scores([text], [[text]], metrics).values()) == {100}
    first_half = text[: len(text) // 2]
    assert all(
        30 < score < 100 for score in record_scores([first_half], [[text]], metrics).values()
    )


@pytest.mark.parametrize(
    "split",
    [
        lambda text: text.replace("Lehrer", "Leh@@ rer").replace("Schule", "Sch@@ u@@ le"),
        lambda text: "▁" + text.replace(" ", " ▁").replace("Lehrer", "Leh rer"),
    ],
)
def test_references_in_subwords_do_not_inflate_a_score(split):
    written, gold = "Der Lehrer geht oft in die Schule", "Der Lehrer geht heute in die Schule"
    with pytest.warns(xlm.XLMWarning, match="split into subwords"):
        assert without_subwords([split(written)], [[split(gold)]]) == ([written], [[gold]])

"""Published models, by name. These download about 5 GB: `make test-hub`."""

import pytest
import torch
import transformers

import xlm
from tests.huggingface.published import assert_same_logits, open_folder

pytestmark = pytest.mark.hub

CAUSAL = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MASKED = ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]
MASKED += ["answerdotai/ModernBERT-base", "distilbert/distilbert-base-multilingual-cased"]
# The first sentence of the Universal Declaration of Human Rights, and some untidy text.
TEXTS = [
    "All human beings are born free and equal in dignity and rights.",
    "Alle Menschen sind frei und gleich an Würde und Rechten geboren.",
    "Все люди рождаются свободными и равными в своем достоинстве и правах.",
    "Όλοι οι άνθρωποι γεννιούνται ελεύθεροι και ίσοι στην αξιοπρέπεια και τα δικαιώματα.",
    "يولد جميع الناس أحراراً متساوين في الكرامة والحقوق.",
    "सभी मनुष्यों को गौरव और अधिकारों के मामले में जन्मजात स्वतन्त्रता और समानता प्राप्त है।",
    "人人生而自由，在尊严和权利上一律平等。",
    "It's 12:45,  isn't it?\tx² = ½ 🙂\nA new line",
]
LONG = " ".join(TEXTS[:2] * 5)  # longer than ModernBERT's local window


@pytest.mark.parametrize("name", CAUSAL + MASKED)
def test_ids_logits_and_what_is_written_are_theirs(name):
    try:
        ours = xlm.load(name, device="cpu")
    except xlm.CheckpointError as error:
        if name in (CAUSAL[2], *MASKED[2:]) and "Hugging Face" in str(
            error
        ):  # not every mirror has it
            pytest.skip(str(error))
        raise
    (task,), (theirs, tokenizer) = ours.tasks.values(), open_folder(name)
    if "SmolLM2" in name:  # AutoTokenizer leaves out a step of its tokenizer.json: lone digits
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    texts = TEXTS + [LONG] * (name in MASKED)
    rows = [
        [*task.layout.frame.opening, *ours.tokenizer.encode(t), *task.layout.frame.closing]
        for t in texts
    ]
    assert rows == tokenizer(texts).input_ids
    # Over 22 layers, rounding moves logits of about 15 by 1e-3, depending on the CPU.
    assert_same_logits(task, theirs, rows, tolerance=3e-3 if "ModernBERT" in name else 1e-3)

    if name in CAUSAL:
        prompts = ["The capital of France is", "Alle Menschen sind", "def add(a, b):\n"]
        found = ours.generate(prompts, temperature=0, max_new_tokens=16)
        for prompt, text in zip(prompts, found, strict=True):
            inputs = tokenizer(prompt, return_tensors="pt")
            (expected,) = theirs.generate(**inputs, do_sample=False, max_new_tokens=16)
            assert text == tokenizer.decode(expected, skip_special_tokens=True)
    else:
        pipeline = transformers.pipeline("fill-mask", theirs, tokenizer=tokenizer)
        for text in ("Paris is the <mask> of France.", "Москва — <mask> России."):
            expected = pipeline(text.replace("<mask>", tokenizer.mask_token), top_k=1)[0]
            best = ours.fill(text).candidates[0][0]
            assert best.token.strip() == expected["token_str"].strip()
            assert best.probability == pytest.approx(expected["score"], abs=1e-3)

    again, its_tokenizer = open_folder(ours.export("back"))
    assert type(again) is type(theirs) and its_tokenizer(texts).input_ids == rows
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_published_tagger_finds_their_entities():
    name, text = "dslim/bert-base-NER", "Amina Okonjo left Port Harcourt for the World Bank ."
    ours = xlm.load(name, device="cpu")
    tagged = ours.tag(text)
    found = [(span.type, " ".join(tagged.words[span.start : span.end])) for span in tagged.spans]
    assert len(found) == 3
    for model in (name, str(ours.export("back"))):
        pipeline = transformers.pipeline("ner", model, aggregation_strategy="first", device="cpu")
        assert found == [(e["entity_group"], text[e["start"] : e["end"]]) for e in pipeline(text)]

"""Published models, by name. These download about 5 GB: `make test-hub`."""

import pytest
import torch
import transformers

import xlm
from tests.huggingface.published import assert_same_logits, framed_ids, only_task, open_folder

pytestmark = pytest.mark.hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERNBERT = "answerdotai/ModernBERT-base"
DISTILBERT = "distilbert/distilbert-base-multilingual-cased"
CAUSAL = ["openai-community/gpt2", "distilbert/distilgpt2", SMOLLM]
MASKED = [
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    MODERNBERT,
    DISTILBERT,
]
NOT_ON_EVERY_MIRROR = (SMOLLM, MODERNBERT, DISTILBERT)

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


def download(name):
    try:
        return xlm.load(name, device="cpu")
    except xlm.CheckpointError as error:
        if name in NOT_ON_EVERY_MIRROR and "Hugging Face" in str(error):
            pytest.skip(str(error))
        raise


def assert_same_model(model, hf_model, hf_tokenizer, texts, tolerance=1e-3):
    """The ids and the logits are the same, and exporting gives back the very weights."""
    rows = [framed_ids(model, text) for text in texts]
    assert rows == hf_tokenizer(texts).input_ids
    assert_same_logits(only_task(model), hf_model, rows, tolerance)

    exported, exported_tokenizer = open_folder(model.export("back"))
    assert type(exported) is type(hf_model)
    assert exported_tokenizer(texts).input_ids == rows
    torch.testing.assert_close(exported.state_dict(), hf_model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_reads_and_writes_as_in_transformers(name):
    model = download(name)
    hf_model, hf_tokenizer = open_folder(name)
    if name == SMOLLM:  # AutoTokenizer leaves out the step of tokenizer.json that splits digits.
        hf_tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert_same_model(model, hf_model, hf_tokenizer, TEXTS)

    prompts = ["The capital of France is", "Alle Menschen sind", "def add(a, b):\n"]
    texts = model.generate(prompts, temperature=0, max_new_tokens=16)
    for prompt, text in zip(prompts, texts, strict=True):
        inputs = hf_tokenizer(prompt, return_tensors="pt")
        (expected,) = hf_model.generate(**inputs, do_sample=False, max_new_tokens=16)
        assert text == hf_tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_model_reads_and_fills_as_in_transformers(name):
    model = download(name)
    hf_model, hf_tokenizer = open_folder(name)
    # Over 22 layers, rounding moves logits of about 15 by 1e-3, depending on the CPU.
    tolerance = 3e-3 if name == MODERNBERT else 1e-3
    assert_same_model(model, hf_model, hf_tokenizer, [*TEXTS, LONG], tolerance)

    pipeline = transformers.pipeline("fill-mask", hf_model, tokenizer=hf_tokenizer)
    for text in ("Paris is the <mask> of France.", "Москва — <mask> России."):
        (expected,) = pipeline(text.replace("<mask>", hf_tokenizer.mask_token), top_k=1)
        best = model.fill(text).candidates[0][0]
        assert best.token.strip() == expected["token_str"].strip()
        assert best.probability == pytest.approx(expected["score"], abs=1e-3)


def test_a_published_tagger_finds_the_same_entities_as_in_transformers():
    name = "dslim/bert-base-NER"
    text = "Amina Okonjo left Port Harcourt for the World Bank ."
    model = download(name)
    tagged = model.tag(text)
    entities = [(span.type, " ".join(tagged.words[span.start : span.end])) for span in tagged.spans]
    assert len(entities) == 3

    for hf_name in (name, str(model.export("back"))):
        ner = transformers.pipeline("ner", hf_name, aggregation_strategy="first", device="cpu")
        expected = [(span["entity_group"], text[span["start"] : span["end"]]) for span in ner(text)]
        assert entities == expected

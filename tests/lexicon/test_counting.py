"""What a lexicon learns from pairs, with no network."""

import itertools
import random

import numpy as np
import pytest

from xlm.lexicon import alignment
from xlm.lexicon.learning import AlignedPairs
from xlm.lexicon.words import WordSplitter, capitalised
from xlm.sample import sample_pairs

ANIMALS = {"dog": "perro", "cat": "gato", "horse": "caballo", "bird": "pájaro", "fish": "pez"}
COLOURS = {"red": "rojo", "black": "negro", "white": "blanco", "green": "verde"}
VERBS = {"runs": "corre", "eats": "come", "sleeps": "duerme", "jumps": "salta"}


def spanish(*more):
    pairs = []
    for animal, colour, verb in itertools.product(ANIMALS, COLOURS, VERBS):
        target = f"El {ANIMALS[animal]} {COLOURS[colour]} {VERBS[verb]}."
        pairs.append((f"The {colour} {animal} {verb}.", target))
        pairs.append((f"The {animal} {verb}.", f"El {ANIMALS[animal]} {VERBS[verb]}."))
    return [*pairs, *more]


def likeliest(lexicon, line, position):
    translations = lexicon.translations(lexicon.split(line), position)
    return max(translations, key=translations.get).strip()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Hi, you.", ["Hi", ",", "you", "."]),
        ("ye' shkèxnã bua'ë", ["ye'", "shkèxnã", "bua'ë"]),
        ("see https://a.org/x?y=1.", ["see", "https://a.org/x?y=1", "."]),
        ("ana.b@c.org, @ana #tag", ["ana.b@c.org", ",", "@ana", "#tag"]),
        ("1,500.25 at 10:30...", ["1,500.25", "at", "10:30", "..."]),
        ("ọ̀rọ̀ हिन्दी 👍🏽", ["ọ̀rọ̀", "हिन्दी", "👍🏽"]),
        ("我喜欢Tom的狗。", ["我", "喜欢", "Tom", "的", "狗", "。"]),
        ("  ", []),
    ],
)
def test_a_line_is_split_into_words_that_spell_it(line, words):
    split = WordSplitter(["喜欢"])(line)
    assert [word.text for word in split] == words
    assert "".join(" " * word.is_spaced + word.text for word in split).strip() == line.strip()


def test_capitalising_spares_tags_and_the_other_letters():
    texts = [' "el dNA', " @ana", " #tag", " 3 dogs"]
    assert list(map(capitalised, texts)) == [' "El dNA', " @ana", " #tag", " 3 dogs"]


def test_the_hmm_gives_the_posteriors_of_summing_over_every_alignment():
    odds = np.random.default_rng(0).uniform(0.1, 3, (1, 4, 3)).astype(np.float32)
    jumps = alignment._Jumps()
    weights = jumps._weights.copy()
    posteriors = jumps.posteriors(odds, np.ones((1, 3), np.float32))[0]

    expected = np.zeros((4, 3))
    total = 0
    for links in itertools.product([None, 0, 1, 2], repeat=4):
        probability = 1.0
        last = -1
        for word, position in enumerate(links):
            if position is None:
                probability *= alignment._UNLINKED
                continue
            row = weights[np.arange(3) - last + alignment._LONGEST_JUMP]
            jump = row[position] / row.sum()
            probability *= (1 - alignment._UNLINKED) * jump * odds[0, word, position]
            last = position
        total += probability
        for word, position in enumerate(links):
            if position is not None:
                expected[word, position] += probability
    assert posteriors == pytest.approx(expected / total, rel=1e-4)


def test_words_are_aligned_across_a_change_of_order():
    aligned = AlignedPairs.of(spanish())
    assert aligned.texts[0] == ("The red dog runs.", "El perro rojo corre.")
    assert aligned.links[0].forward.argmax(1).tolist() == [0, 2, 1, 3, 4]
    assert aligned.reversed().links[0].forward.argmax(1).tolist() == [0, 2, 1, 3, 4]


def test_a_word_that_occurs_once_gets_its_own_translation_and_no_other():
    lexicon = AlignedPairs.of(
        spanish(("The red squirrel eats.", "El ardilla rojo come."))
    ).lexicon()
    entries = [entry for entry in lexicon.entries() if entry.source == "squirrel"]
    assert entries[0].target == "ardilla"
    assert lexicon.word_for_word("The squirrel sleeps.") == "El ardilla duerme."


def test_word_for_word_keeps_capitals_punctuation_and_what_it_does_not_know():
    lexicon = AlignedPairs.of(spanish()).lexicon()
    line = 'Dog ("Rex", 47) eats Fish: www.a.org!'
    assert lexicon.word_for_word(line) == 'Perro ("Rex", 47) come Pez: www.a.org!'


def test_a_neighbour_chooses_among_a_words_translations():
    pairs = spanish()
    for verb, translation in VERBS.items():
        pairs += [(f"The cow {verb}.", f"La vaca {translation}.")] * 2
    lexicon = AlignedPairs.of(pairs).lexicon()
    assert likeliest(lexicon, "The cow eats.", 0) == "La"
    assert likeliest(lexicon, "The dog eats.", 0) == "El"


def test_words_that_change_places_are_expected_to():
    lexicon = AlignedPairs.of(spanish()).lexicon()
    _, black, cat, eats, _ = lexicon.split("The black cat eats.")
    assert lexicon.swap_probability(black, cat) > 0.9
    assert lexicon.swap_probability(cat, eats) < 0.1


def test_an_unseen_word_is_backed_off_to_its_stem_or_copied():
    lexicon = AlignedPairs.of(spanish()).lexicon()
    assert likeliest(lexicon, "The horses", 1) == "caballo"
    assert likeliest(lexicon, "The seahorse", 1) == "caballo"
    assert likeliest(lexicon, "The Zanzibar", 1) == "Zanzibar"
    assert likeliest(lexicon, "The Horseman", 1) == "Horseman"
    assert likeliest(lexicon, "The ho", 1) == "ho"
    assert likeliest(lexicon, "The 1984", 1) == "1984"


def test_an_unseen_word_is_respelt_as_cognates_are():
    rng = random.Random(0)
    stems = [
        rng.choice("bdfgkv") + rng.choice("ao") + rng.choice("cmnprs") + rng.choice("aeiou")
        for _ in range(60)
    ]
    cognates = [(f"The {stem}ltion eats.", f"El {stem}lción come.") for stem in stems]
    lexicon = AlignedPairs.of(spanish(*cognates)).lexicon()
    assert likeliest(lexicon, "The vocation", 1) == "vocación"


def test_the_users_dictionary_outweighs_a_single_occurrence():
    pairs = spanish(("The owl eats.", "El lechuza come."))
    aligned = AlignedPairs.of(pairs, dictionary=[("owl", "búho"), ("hen", "ave de corral")])
    assert aligned.lexicon().word_for_word("owl hen") == "búho ave de corral"
    assert aligned.reversed().lexicon().word_for_word("búho") == "owl"


def test_scripts_without_spaces_are_glossed_without_them():
    names = {"dog": "狗", "cat": "猫咪", "bird": "鸟"}
    verbs = {"eats": "吃饭", "runs": "跑", "sleeps": "睡觉"}
    pairs = [(f"{n} {v}", names[n] + verbs[v]) for n in names for v in verbs] * 3
    aligned = AlignedPairs.of(pairs, pieces=["猫咪", "吃饭", "睡觉"])
    assert aligned.lexicon().word_for_word("cat sleeps") == "猫咪睡觉"
    assert aligned.reversed().lexicon().word_for_word("猫咪睡觉") == "cat sleeps"


def test_a_corpus_that_spaces_its_chinese_gets_spaces():
    pairs = [(f"{n} {v}", f"{N} {V}") for n, N in ["d狗", "c猫"] for v, V in ["e吃", "r跑"]] * 3
    assert AlignedPairs.of(pairs).lexicon().word_for_word("c r") == "猫 跑"


def test_joining_keeps_the_words_of_both_and_counts_no_pair_twice():
    first = AlignedPairs.of(spanish()).lexicon()
    second = AlignedPairs.of(sample_pairs(("en", "de"), 50, seed=1)).lexicon()
    assert list(first.joined(first).entries()) == list(first.entries())
    sources = {entry.source for entry in second.joined(first).entries()}
    assert sources >= {entry.source for entry in [*first.entries(), *second.entries()]}


@pytest.mark.parametrize("pairs", [[("a", "b")], [("!", "?")], [("a", "b " * 300)]])
def test_the_least_of_corpora_gives_a_lexicon(pairs):
    lexicon = AlignedPairs.of(pairs).lexicon()
    for position in range(3):
        probabilities = lexicon.translations(lexicon.split("a new !"), position)
        assert sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("'The cat' eats", [" '", "the", "cat", "'", "eats"]),
        ("a ‘dog’, 'no!'", ["a", " ‘", "dog", "’", ",", " '", "no", "!", "'"]),
        ("don’t İyi 'aixi", ["don't", "iyi", "'aixi"]),
    ],
)
def test_an_apostrophe_is_a_letter_unless_it_quotes(line, keys):
    assert [word.key for word in WordSplitter()(line)] == keys


def test_a_translation_has_no_comma_and_a_number_no_unit():
    more = [("The dog eats 100.", "El perro come 100 euros."), ("Owl eats.", "Búho, come.")]
    lexicon = AlignedPairs.of(spanish(*more)).lexicon()
    assert likeliest(lexicon, "The 100 cat", 1) == "100"
    assert likeliest(lexicon, "The owl eats", 1).lower() == "búho"


def test_a_dictionary_may_list_several_senses_and_words_without_spaces():
    dictionary = [("badger", "tejón, tasugo"), ("猫头鹰", "búho")]
    aligned = AlignedPairs.of(spanish(), dictionary)
    assert aligned.lexicon().word_for_word("badger 猫头鹰") in ("tejón búho", "tasugo búho")
    assert aligned.reversed().lexicon().word_for_word("tejón tasugo") == "badger badger"


def test_chinese_marks_spaces_and_capitals_become_the_other_languages():
    names = {"dog": "狗", "cat": "猫", "bird": "鸟"}
    verbs = {"eats": "吃", "runs": "跑", "sleeps": "睡"}
    pairs = []
    for name, verb, other in itertools.product(names, verbs, names):
        english = f"{name.capitalize()} {verb}, {other} {verb}."
        pairs.append((english, f"{names[name]}{verbs[verb]}，{names[other]}{verbs[verb]}。"))
    aligned = AlignedPairs.of(pairs)
    english = "Dog eats, Tom runs. Cat sleeps 25 bird."
    chinese = "狗吃，Tom跑。猫睡25鸟。"
    assert aligned.lexicon().word_for_word(english) == chinese
    assert aligned.reversed().lexicon().word_for_word(chinese) == english


def test_joining_a_small_lexicon_keeps_what_a_large_one_knew_of_order():
    large = AlignedPairs.of(spanish()).lexicon()
    small = AlignedPairs.of([("The black cat eats.", "El negro gato come.")]).lexicon()
    _, black, cat = large.split("The black cat")
    assert small.joined(large).swap_probability(black, cat) > 0.9


def test_long_pairs_are_not_padded_together_with_many_others():
    groups = alignment._by_length([500] * 40 + [10] * 300)
    assert [len(group) for group in groups] == [256, 44, 17, 17, 6]

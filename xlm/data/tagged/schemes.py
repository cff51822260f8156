"""How tags mark spans. Within xlm they are BIO: B-PER begins a name, and I-PER continues it.

A file has a spelling, such as B_PER or PER-B, and a scheme, such as IOB1 or BIOES.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

OUTSIDE = "O"
# The parts of speech of Universal Dependencies.
UPOS = frozenset(
    re.findall(
        r"\w+", "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
    )
)

# E and L end a span, S, U and W are a whole one, and M is its middle.
_CONTINUING_LETTERS = "IELM"
_ENDING_LETTERS = "ELSUW"
_IN_SPAN = re.compile(r"[BIESLUM]-.+|[BI]")
_PREFIXED = re.compile(r"(?i)(?P<letter>[BIELMSUW])((?P<separator>[-_.:])(?P<type>.+))?")
_SUFFIXED = re.compile(r"(?i)((?P<type>.+)(?P<separator>[-_.:]))?(?P<letter>[BIELMSUW])")
# Among spans' tags, these always mean O.
_LIKE_OUTSIDE = (OUTSIDE, "o", "0", "_", "-")
# So do these, in any case, in a file that lacks those. An annotator may leave the cell blank.
_WORDS_FOR_OUTSIDE = ("other", "out", "outside", "none", "")
# Loc and Per are also grammatical cases.
_ENTITY_TYPE = re.compile(
    r"(PERS?|LOC|ORG|MISC|GPE|pers?|loc|org|(?i:person|location|organi[sz]ation))\b"
)


def in_span(tag: str) -> bool:
    return bool(_IN_SPAN.fullmatch(tag))


def is_span_tag(tag: str) -> bool:
    """Whether BIO or a relative of it, such as IOB1 or BIOES, may have this tag."""
    return tag == OUTSIDE or in_span(tag)


def are_bio(tags: Collection[str]) -> bool:
    """Whether these tags mark spans, and are spelt as xlm spells them."""
    return any(map(in_span, tags)) and all(map(is_span_tag, tags))


# Spellings


@dataclass(frozen=True)
class Spelling:
    """How a file, or a model, writes the tags of spans."""

    outside: str = OUTSIDE
    has_letters: bool = True  # Stanford's files have only the type, as in PERSON
    is_suffix: bool = False
    is_lower: bool = False
    separator: str = "-"
    types: Mapping[str, str] = field(default_factory=dict)  # as mostly spelt, by their lower case

    def parse(self, tag: str) -> tuple[str, str] | None:
        """Return a tag's letter and type, or None if it is none of this spelling's."""
        if tag == self.outside or tag in _LIKE_OUTSIDE:
            return OUTSIDE, ""
        if not self.has_letters:
            return ("I", tag) if tag else None
        match = (_SUFFIXED if self.is_suffix else _PREFIXED).fullmatch(tag)
        if not match:
            return None
        return match["letter"].upper(), self._as_mostly_spelt(match["type"] or "")

    def to_bio(self, tags: Sequence[str]) -> list[str]:
        """Rewrite a sentence's tags as BIO. An I- that continues nothing begins a span."""
        bio_tags = []
        open_type = None  # while the next word may continue a span
        for tag in tags:
            letter, span_type = self.parse(tag) or (OUTSIDE, "")
            if letter == OUTSIDE:
                bio_tags.append(OUTSIDE)
                open_type = None
                continue
            continues = letter in _CONTINUING_LETTERS and span_type == open_type
            bio_letter = "I" if continues else "B"
            bio_tags.append(f"{bio_letter}-{span_type}" if span_type else bio_letter)
            open_type = None if letter in _ENDING_LETTERS else span_type
        return bio_tags

    def spell(self, letter: str, span_type: str) -> str:
        if letter == OUTSIDE:
            return self.outside
        span_type = self._as_mostly_spelt(span_type)
        if self.is_lower:
            letter = letter.lower()
        if not span_type:
            return letter
        if not self.has_letters:
            return span_type
        if self.is_suffix:
            return span_type + self.separator + letter
        return letter + self.separator + span_type

    def _as_mostly_spelt(self, span_type: str) -> str:
        # A type of one letter may differ from another in nothing but its case.
        if len(span_type) < 2:
            return span_type
        return self.types.get(span_type.lower(), span_type)


def find_spelling(counts: Counter[str]) -> Spelling | None:
    """Return the spelling of tags that mark spans, or None for plain labels.

    `counts` has the words of each tag. A few may be slips, which the spelling does not parse.
    """
    outside = _find_outside(counts)
    inside: Counter[str] = Counter()
    for tag, count in counts.items():
        if tag not in (outside, "", *_LIKE_OUTSIDE):
            inside[tag] = count
    if not inside:
        return None
    for pattern in (_PREFIXED, _SUFFIXED):
        matches = {}
        for tag, _ in inside.most_common():
            match = pattern.fullmatch(tag)
            if match:
                matches[tag] = match
        if _mark_spans(matches, inside, has_outside=outside is not None):
            return _spelling_of(list(matches.values()), outside)
    if outside is not None and _are_bare_types(inside, outside):
        return Spelling(outside, has_letters=False)
    return None


def spelling_of_labels(labels: Collection[str]) -> Spelling | None:
    """Return the spelling of a model's labels, if they all mark spans."""
    if are_bio(labels):
        return Spelling()
    spelling = find_spelling(Counter(labels))
    return spelling if spelling and all(map(spelling.parse, labels)) else None


def _find_outside(tags: Collection[str]) -> str | None:
    for spelling in _LIKE_OUTSIDE:
        if spelling in tags:
            return spelling
    by_lower_case = {tag.lower(): tag for tag in tags}
    for spelling in _WORDS_FOR_OUTSIDE:
        if spelling in by_lower_case:
            return by_lower_case[spelling]
    return None


def _mark_spans(
    matches: Mapping[str, re.Match[str]], inside: Counter[str], has_outside: bool
) -> bool:
    """Tell spans from parts of speech such as S, I and NN-B. `matches` look like spans' tags."""
    typed = [tag for tag, match in matches.items() if match["type"]]
    letters = {match["letter"].upper() for match in matches.values()}
    if not typed:
        has_end = "B" in letters and not letters.isdisjoint("EL")
        is_a_scheme = has_end or letters <= {"B", "I"}
        # Single letters say so little that only one word in a hundred may have another tag.
        return is_a_scheme and 100 * sum(inside[tag] for tag in matches) >= 99 * inside.total()

    typed_words = sum(inside[tag] for tag in typed)
    other_words = inside.total() - typed_words
    if all(map(in_span, typed)):  # no tag set but that of spans has many tags such as B-PER
        return typed_words >= other_words
    types = {matches[tag]["type"] for tag in typed}
    has_two_letters_for_a_type = len(types) < len(typed)
    return (has_outside or has_two_letters_for_a_type) and typed_words >= 5 * other_words


def _spelling_of(matches: Sequence[re.Match[str]], outside: str | None) -> Spelling:
    """`matches` are those of the tags within spans, the commonest first."""
    types: dict[str, str] = {}
    for match in matches:
        if match["type"]:
            types.setdefault(match["type"].lower(), match["type"])
    commonest = matches[0]
    return Spelling(
        outside=OUTSIDE if outside is None else outside,
        is_suffix=commonest.re is _SUFFIXED,
        is_lower=commonest["letter"].islower(),
        separator=commonest["separator"] or "-",
        types=types,
    )


def _are_bare_types(tags: Collection[str], outside: str) -> bool:
    """Whether they are as PER and DISEASE, and not as the parts of speech N and PRON."""
    if not UPOS.isdisjoint(tags) or any(len(tag) < 3 for tag in tags):
        return False
    if any(map(_ENTITY_TYPE.match, tags)):
        return True
    return outside == OUTSIDE and all(tag.isupper() and tag.isalpha() for tag in tags)


# Schemes


@dataclass(frozen=True)
class Scheme:
    """The letters for a span of one word, and for the words of a longer one."""

    single: str
    first: str
    middle: str
    last: str
    # For a first or last word that touches another span of its type, if the scheme marks only that.
    touching_first: str = ""
    touching_last: str = ""

    def letter(self, previous: str, tag: str, following: str) -> str:
        """Return the letter for a BIO tag, given its neighbours."""
        if tag == OUTSIDE:
            return OUTSIDE
        is_first = tag[0] == "B"
        is_last = following[0] != "I"
        if self.touching_first and is_first and previous != OUTSIDE and previous[1:] == tag[1:]:
            return self.touching_first
        if self.touching_last and following == "B" + tag[1:]:
            return self.touching_last
        if is_first:
            return self.single if is_last else self.first
        return self.last if is_last else self.middle

    def write(self, bio_tags: Sequence[str], spelling: Spelling) -> list[str]:
        padded = [OUTSIDE, *bio_tags, OUTSIDE]
        tags = []
        for previous, tag, following in zip(padded, bio_tags, padded[2:], strict=False):
            tags.append(spelling.spell(self.letter(previous, tag, following), tag[2:]))
        return tags


# Where several fit a file, the first is taken. IO is IOB1 whose spans never touch.
_SCHEMES = {
    "BIO": Scheme("B", "B", "I", "I"),
    "IOB1": Scheme("I", "I", "I", "I", touching_first="B"),
    "BIOES": Scheme("S", "B", "I", "E"),
    "BILOU": Scheme("U", "B", "I", "L"),
    "BMES": Scheme("S", "B", "M", "E"),
    "BMEWO": Scheme("W", "B", "M", "E"),
    "BIOE": Scheme("B", "B", "I", "E"),
    "IOE2": Scheme("E", "I", "I", "E"),
    "IOE1": Scheme("I", "I", "I", "I", touching_last="E"),
}


def find_scheme(sentences: Sequence[Sequence[str]], spelling: Spelling) -> Scheme:
    """Return the scheme that writes most of these sentences' tags as they are."""
    agreements: Counter[str] = Counter()
    for tags in sentences:
        bio_tags = spelling.to_bio(tags)
        for name, scheme in _SCHEMES.items():
            if scheme.write(bio_tags, spelling) == list(tags):
                agreements[name] += 1
    return _SCHEMES[max(_SCHEMES, key=lambda name: agreements[name])]

"""Language codes and names, and a model's languages with their token counts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xlm.errors import DataError, OptionError

if TYPE_CHECKING:
    from torch import Tensor

UNDETERMINED = "und"

# ISO 639-1 codes with their English names, and a few others that headers often use.
_TABLE = """
aa afar, ab abkhaz, ae avestan, af afrikaans, ak akan, am amharic, an aragonese, ar arabic,
as assamese, av avar, ay aymara, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
bi bislama, bm bambara, bn bengali bangla, bo tibetan, br breton, bs bosnian, ca catalan,
ce chechen, ch chamorro, co corsican, cr cree, cs czech čeština ces, cu slavonic, cv chuvash,
cy welsh, da danish, de german deutsch allemand deu, dv dhivehi, dz dzongkha, ee ewe, el greek,
en english englisch anglais inglés eng, eo esperanto, es spanish español spanisch spa, et estonian,
eu basque, fa persian farsi, ff fula, fi finnish, fj fijian, fo faroese,
fr french français französisch fra, fy frisian, ga irish, gd gaelic, gl galician, gn guarani,
gu gujarati, gv manx, ha hausa, he hebrew, hi hindi, ho motu, hr croatian, ht haitian,
hu hungarian, hy armenian, hz herero, ia interlingua, id indonesian, ie interlingue, ig igbo,
ii nuosu, ik inupiaq, io ido, is icelandic, it italian italiano ita, iu inuktitut, ja japanese,
jv javanese, ka georgian, kg kongo, ki kikuyu, kj kuanyama, kk kazakh, kl greenlandic, km khmer,
kn kannada, ko korean, kr kanuri, ks kashmiri, ku kurdish, kv komi, kw cornish, ky kyrgyz,
la latin, lb luxembourgish, lg luganda, li limburgish, ln lingala, lo lao, lt lithuanian, lu luba,
lv latvian, mg malagasy, mh marshallese, mi maori, mk macedonian, ml malayalam, mn mongolian,
mr marathi, ms malay, mt maltese, my burmese, na nauruan, nb bokmål, nd ndebele, ne nepali,
ng ndonga, nl dutch nederlands, nn nynorsk, no norwegian, nr, nv navajo, ny chichewa, oc occitan,
oj ojibwe, om oromo, or odia, os ossetian, pa punjabi, pi pali, pl polish polski, ps pashto,
pt portuguese português por, qu quechua, rm romansh, rn kirundi, ro romanian, ru russian rus,
rw kinyarwanda, sa sanskrit, sc sardinian, sd sindhi, se sami, sg sango, si sinhala, sk slovak,
sl slovene slovenian, sm samoan, sn shona, so somali, sq albanian, sr serbian, ss swati, st sotho,
su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, ti tigrinya,
tk turkmen, tl tagalog, tn tswana, to tongan, tr turkish, ts tsonga, tt tatar, tw twi, ty tahitian,
ug uyghur, uk ukrainian, ur urdu, uz uzbek, ve venda, vi vietnamese, vo volapük, wa walloon,
wo wolof, xh xhosa, yi yiddish, yo yoruba, za zhuang, zh chinese zho, zu zulu
"""
_CODES = {name: entry.split()[0] for entry in _TABLE.split(",") for name in entry.split()}
# Most small languages have a three-letter code only, so any other such suffix counts as one.
_FILE_TYPES = frozenset(
    re.findall(
        r"\w+",
        """all asc bak bin bpe cfg cpp css csv dat dev doc htm hyp idx ini jpg log lst new old org
        out pdf php png raw ref rst rtf spm sql srt tab tar tex tmp tok trn tst tsv txt utf val vec
        vtt xls xml yml zip zst""",
    )
)


def language_name(written: str) -> str:
    name = written.strip().replace("-", "_")
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise DataError(f"{written!r} is not a language name. Use letters, digits and _.")
    return name


def suffix_language(suffix: str) -> str | None:
    """Return the language of a file suffix such as `.de`, `.pt-BR` or `.npi_Deva`."""
    match = re.fullmatch(r"\.(([a-z]{2,3})([-_][A-Z][A-Za-z]{1,3})?)", suffix)
    if not match or match[2] in _FILE_TYPES or (len(match[2]) == 2 and match[2] not in _CODES):
        return None
    return language_name(match[1])


def language_code(word: str) -> str | None:
    """Return `de` for `de`, `DE`, `German` or `Deutsch`. `No` and `Hi` are words, not codes."""
    return None if len(word) <= 3 and word.istitle() else _CODES.get(word.casefold())


@dataclass(frozen=True)
class Languages:
    names: tuple[str, ...] = (UNDETERMINED,)  # in the order of the language embeddings
    pairs: tuple[tuple[str, str], ...] = ()
    counts: "Tensor | None" = None  # [languages, vocabulary]: token counts in the training text

    def find(self, written: str, flag: str) -> str:
        name = written.replace("-", "_")
        if name not in self.names:
            raise OptionError(f"{flag} {written}: this model knows {', '.join(self.names)}.")
        return name

    def guess(self, ids: Sequence[int], among: Sequence[str] = ()) -> str:
        """Identify the language of `ids`, with a unigram model of each one's training text."""
        among = among or self.names
        if self.counts is None or len(among) == 1:
            return among[0]
        counts = self.counts[[self.names.index(name) for name in among]]
        shares = counts[:, list(ids)] / counts.sum(1, keepdim=True).clamp(min=1)
        return among[int((shares + 1e-7).log().sum(1).argmax())]

    def to_state(self) -> dict[str, Any]:
        return {"names": list(self.names), "pairs": [*map(list, self.pairs)], "counts": self.counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Languages":
        counts = None if state["counts"] is None else state["counts"].clone()  # unmaps the file
        return cls(tuple(state["names"]), tuple((a, b) for a, b in state["pairs"]), counts)

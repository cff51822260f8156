"""The words of the synthetic sample, in English, German and French.

Words are drawn by their position, so adding or moving one changes the whole sample.
"""

from dataclasses import dataclass
from typing import NamedTuple


class NounForms(NamedTuple):
    singular: str
    plural: str


@dataclass(frozen=True)
class Noun:
    kind: str  # such as person or food; verbs and adjectives say which kinds they suit
    english: NounForms
    german: NounForms
    german_gender: str
    french: NounForms
    french_gender: str


class FrenchAdjective(NamedTuple):
    masculine: str
    feminine: str
    before_vowel: str  # the masculine there, as in "vieil homme"


@dataclass(frozen=True)
class Adjective:
    kinds: frozenset[str]  # of the nouns that it suits
    english: str
    german: str  # without an ending
    french: FrenchAdjective
    french_first: bool  # whether it stands before its noun


class Conjugation(NamedTuple):
    """A verb's form for each of these subjects. The sample has no second person."""

    i: str
    he: str
    we: str
    they: str


class EnglishVerb(NamedTuple):
    base: str
    third_person: str
    past: str


class GermanVerb(NamedTuple):
    infinitive: str
    third_person: str
    participle: str


class FrenchVerb(NamedTuple):
    present: Conjugation
    participle: str
    future_stem: str


@dataclass(frozen=True)
class Verb:
    subjects: frozenset[str]  # kinds of nouns
    objects: frozenset[str]  # empty if it takes none
    english: EnglishVerb
    german: GermanVerb
    french: FrenchVerb


class Adverbial(NamedTuple):
    """A place or a time."""

    english: str
    german: str
    french: str


# English (plural if not -s) | gender, German, plural | gender, French (plural if not -s)
_NOUNS = {
    "person": """
        man men | m Mann Männer | m homme
        woman women | f Frau Frauen | f femme
        child children | n Kind Kinder | m enfant
        girl | n Mädchen Mädchen | f fille
        teacher | m Lehrer Lehrer | m professeur
        doctor | m Arzt Ärzte | m médecin
        baker | m Bäcker Bäcker | m boulanger
        friend | m Freund Freunde | m ami
        brother | m Bruder Brüder | m frère
        sister | f Schwester Schwestern | f sœur
        uncle | m Onkel Onkel | m oncle
        aunt | f Tante Tanten | f tante
        singer | f Sängerin Sängerinnen | f chanteuse
        painter | m Maler Maler | m peintre
        cook | m Koch Köche | m cuisinier
        gardener | m Gärtner Gärtner | m jardinier
        pupil | m Schüler Schüler | m élève
        guest | m Gast Gäste | m invité
        king | m König Könige | m roi
        queen | f Königin Königinnen | f reine""",
    "animal": """
        dog | m Hund Hunde | m chien
        cat | f Katze Katzen | m chat
        horse | n Pferd Pferde | m cheval chevaux
        bird | m Vogel Vögel | m oiseau oiseaux
        cow | f Kuh Kühe | f vache
        sheep sheep | n Schaf Schafe | m mouton
        goat | f Ziege Ziegen | f chèvre
        rabbit | n Kaninchen Kaninchen | m lapin
        mouse mice | f Maus Mäuse | f souris souris
        duck | f Ente Enten | m canard
        pig | n Schwein Schweine | m cochon
        donkey | m Esel Esel | m âne
        fox foxes | m Fuchs Füchse | m renard""",
    "food": """
        apple | m Apfel Äpfel | f pomme
        pear | f Birne Birnen | f poire
        cake | m Kuchen Kuchen | m gâteau gâteaux
        egg | n Ei Eier | m œuf
        tomato tomatoes | f Tomate Tomaten | f tomate
        carrot | f Karotte Karotten | f carotte
        banana | f Banane Bananen | f banane
        orange | f Orange Orangen | f orange
        strawberry strawberries | f Erdbeere Erdbeeren | f fraise
        cherry cherries | f Kirsche Kirschen | f cerise
        onion | f Zwiebel Zwiebeln | m oignon
        biscuit | m Keks Kekse | m biscuit
        sausage | f Wurst Würste | f saucisse""",
    "thing": """
        chair | m Stuhl Stühle | f chaise
        table | m Tisch Tische | f table
        lamp | f Lampe Lampen | f lampe
        key | m Schlüssel Schlüssel | f clé
        ball | m Ball Bälle | m ballon
        cup | f Tasse Tassen | f tasse
        plate | m Teller Teller | f assiette
        knife knives | n Messer Messer | m couteau couteaux
        spoon | m Löffel Löffel | f cuillère
        mirror | m Spiegel Spiegel | m miroir
        basket | m Korb Körbe | m panier
        umbrella | m Regenschirm Regenschirme | m parapluie
        guitar | f Gitarre Gitarren | f guitare""",
    "container": """
        bag | f Tasche Taschen | m sac
        bottle | f Flasche Flaschen | f bouteille
        box boxes | f Schachtel Schachteln | f boîte
        suitcase | m Koffer Koffer | f valise
        parcel | n Paket Pakete | m paquet""",
    "opening": """
        door | f Tür Türen | f porte
        window | n Fenster Fenster | f fenêtre
        cupboard | m Schrank Schränke | f armoire""",
    "vehicle": """
        car | n Auto Autos | f voiture
        bicycle | n Fahrrad Fahrräder | m vélo
        boat | n Boot Boote | m bateau bateaux
        lorry lorries | m Lastwagen Lastwagen | m camion
        tractor | m Traktor Traktoren | m tracteur""",
    "clothing": """
        coat | m Mantel Mäntel | m manteau manteaux
        hat | m Hut Hüte | m chapeau chapeaux
        shirt | n Hemd Hemden | f chemise
        dress dresses | n Kleid Kleider | f robe
        jacket | f Jacke Jacken | f veste
        skirt | m Rock Röcke | f jupe
        scarf scarves | m Schal Schals | f écharpe""",
    "writing": """
        book | n Buch Bücher | m livre
        letter | m Brief Briefe | f lettre
        story stories | f Geschichte Geschichten | f histoire
        poem | n Gedicht Gedichte | m poème
        novel | m Roman Romane | m roman
        message | f Nachricht Nachrichten | m message""",
    "building": """
        house | n Haus Häuser | f maison
        bridge | f Brücke Brücken | m pont
        tower | m Turm Türme | f tour
        church churches | f Kirche Kirchen | f église
        castle | n Schloss Schlösser | m château châteaux
        hotel | n Hotel Hotels | m hôtel""",
}

_OBJECTS = "thing container vehicle clothing"
# kinds | English | German | French forms; < stands before its noun
_ADJECTIVES = f"""
    animal food building opening {_OBJECTS} | small | klein | < petit petite
    building opening {_OBJECTS} | big | groß | < grand grande
    person animal writing building {_OBJECTS} | old | alt | < vieux vieille vieil
    writing building {_OBJECTS} | new | neu | < nouveau nouvelle nouvel
    animal writing building {_OBJECTS} | beautiful | schön | < beau belle bel
    person animal | young | jung | < jeune jeune
    food writing | good | gut | < bon bonne
    writing | long | lang | < long longue
    writing | short | kurz | court courte
    writing | funny | lustig | drôle drôle
    person writing | sad | traurig | triste triste
    person | happy | glücklich | heureux heureuse
    person | polite | höflich | poli polie
    person | rich | reich | riche riche
    person writing building | famous | berühmt | célèbre célèbre
    person animal | tired | müd | fatigué fatiguée
    person animal | sick | krank | malade malade
    person animal | curious | neugierig | curieux curieuse
    animal vehicle | fast | schnell | rapide rapide
    food | fresh | frisch | frais fraîche
    food | delicious | köstlich | délicieux délicieuse
    container | empty | leer | vide vide
    container thing | heavy | schwer | lourd lourde
    opening {_OBJECTS} | dirty | schmutzig | sale sale
    opening {_OBJECTS} | red | rot | rouge rouge
    opening {_OBJECTS} | blue | blau | bleu bleue
    opening {_OBJECTS} | green | grün | vert verte
    opening {_OBJECTS} | yellow | gelb | jaune jaune
    animal {_OBJECTS} | black | schwarz | noir noire
    animal building {_OBJECTS} | white | weiß | blanc blanche
    animal building {_OBJECTS} | grey | grau | gris grise"""

# subjects > objects | English | German | French: a regular infinitive, or all six forms
# (je, il, nous, ils, the participle, and the stem of the future)
_VERBS = f"""
    person > food {_OBJECTS} | buy buys bought | kaufen kauft gekauft |
        achète achète achetons achètent acheté achèter
    person > food animal {_OBJECTS} | sell sells sold | verkaufen verkauft verkauft |
        vends vend vendons vendent vendu vendr
    person animal > person animal building vehicle | see sees saw | sehen sieht gesehen |
        vois voit voyons voient vu verr
    person animal > food | eat eats ate | essen isst gegessen |
        mange mange mangeons mangent mangé manger
    person > writing | read reads read | lesen liest gelesen | lis lit lisons lisent lu lir
    person > writing | write writes wrote | schreiben schreibt geschrieben |
        écris écrit écrivons écrivent écrit écrir
    person > writing | translate translates translated | übersetzen übersetzt übersetzt |
        traduis traduit traduisons traduisent traduit traduir
    person > container opening | open opens opened | öffnen öffnet geöffnet |
        ouvre ouvre ouvrons ouvrent ouvert ouvrir
    person > building | build builds built | bauen baut gebaut |
        construis construit construisons construisent construit construir
    person > thing container clothing | lose loses lost | verlieren verliert verloren |
        perds perd perdons perdent perdu perdr
    person animal > person animal | hear hears heard | hören hört gehört |
        entends entend entendons entendent entendu entendr
    person > animal | feed feeds fed | füttern füttert gefüttert |
        nourris nourrit nourrissons nourrissent nourri nourrir
    person > food {_OBJECTS} | choose chooses chose | wählen wählt gewählt |
        choisis choisit choisissons choisissent choisi choisir
    person > container opening | close closes closed | schließen schließt geschlossen | fermer
    person animal > food thing container | find finds found | finden findet gefunden | trouver
    person > clothing | wear wears wore | tragen trägt getragen | porter
    person > clothing vehicle food | wash washes washed | waschen wäscht gewaschen | laver
    person > vehicle opening thing | repair repairs repaired | reparieren repariert repariert |
        réparer
    person > animal building | draw draws drew | zeichnen zeichnet gezeichnet | dessiner
    person > building | visit visits visited | besichtigen besichtigt besichtigt | visiter
    person > food | cut cuts cut | schneiden schneidet geschnitten | couper
    person > food thing container | bring brings brought | bringen bringt gebracht | apporter
    person > thing container food | hide hides hid | verstecken versteckt versteckt | cacher
    person > thing container clothing | forget forgets forgot | vergessen vergisst vergessen |
        oublier
    person > person | greet greets greeted | begrüßen begrüßt begrüßt | saluer
    person > person | meet meets met | treffen trifft getroffen | rencontrer
    person > vehicle | rent rents rented | mieten mietet gemietet | louer
    person animal > | sleep sleeps slept | schlafen schläft geschlafen |
        dors dort dormons dorment dormi dormir
    person animal > | wait waits waited | warten wartet gewartet |
        attends attend attendons attendent attendu attendr
    person > | laugh laughs laughed | lachen lacht gelacht | ris rit rions rient ri rir
    person animal > | play plays played | spielen spielt gespielt | jouer
    person > | sing sings sang | singen singt gesungen | chanter
    person > | dance dances danced | tanzen tanzt getanzt | danser
    person > | work works worked | arbeiten arbeitet gearbeitet | travailler
    person > | cry cries cried | weinen weint geweint | pleurer"""

# English | German | French
_PLACES = """
    in the garden | im Garten | dans le jardin
    in the park | im Park | dans le parc
    in the forest | im Wald | dans la forêt
    in the village | im Dorf | dans le village
    in the street | auf der Straße | dans la rue
    in the yard | im Hof | dans la cour
    in town | in der Stadt | en ville
    at the market | auf dem Markt | au marché
    at the station | am Bahnhof | à la gare
    on the beach | am Strand | sur la plage
    on the farm | auf dem Bauernhof | à la ferme
    behind the school | hinter der Schule | derrière l'école
    in front of the museum | vor dem Museum | devant le musée
    near the lake | am See | près du lac"""

_TIMES = {
    "present": """
        today | heute | aujourd'hui
        now | jetzt | maintenant
        every day | jeden Tag | chaque jour
        in summer | im Sommer | en été""",
    "past": """
        yesterday | gestern | hier
        last week | letzte Woche | la semaine dernière
        last year | letztes Jahr | l'année dernière
        this morning | heute Morgen | ce matin""",
    "future": """
        tomorrow | morgen | demain
        next week | nächste Woche | la semaine prochaine
        next year | nächstes Jahr | l'année prochaine
        tonight | heute Abend | ce soir""",
}


def _rows(table: str) -> list[list[str]]:
    """Split a table into rows of cells. A line that ends in | continues on the next."""
    rows = []
    for line in table.strip().replace("|\n", "|").split("\n"):
        rows.append([cell.strip() for cell in line.split("|")])
    return rows


def _noun_forms(text: str) -> NounForms:
    singular, _, plural = text.partition(" ")
    return NounForms(singular, plural or singular + "s")


def _read_nouns() -> list[Noun]:
    nouns = []
    for kind, table in _NOUNS.items():
        for english, german, french in _rows(table):
            german_gender, german_forms = german.split(maxsplit=1)
            french_gender, french_forms = french.split(maxsplit=1)
            noun = Noun(
                kind=kind,
                english=_noun_forms(english),
                german=_noun_forms(german_forms),
                german_gender=german_gender,
                french=_noun_forms(french_forms),
                french_gender=french_gender,
            )
            nouns.append(noun)
    return nouns


def _read_adjectives() -> list[Adjective]:
    adjectives = []
    for kinds, english, german, french in _rows(_ADJECTIVES):
        forms = french.removeprefix("<").split()
        before_vowel = forms[2] if len(forms) > 2 else forms[0]
        adjective = Adjective(
            kinds=frozenset(kinds.split()),
            english=english,
            german=german,
            french=FrenchAdjective(forms[0], forms[1], before_vowel),
            french_first=french.startswith("<"),
        )
        adjectives.append(adjective)
    return adjectives


def _french_verb(text: str) -> FrenchVerb:
    if " " in text:
        je, il, nous, ils, participle, future_stem = text.split()
        return FrenchVerb(Conjugation(je, il, nous, ils), participle, future_stem)
    stem = text.removesuffix("er")
    present = Conjugation(stem + "e", stem + "e", stem + "ons", stem + "ent")
    return FrenchVerb(present, participle=stem + "é", future_stem=text)


def _read_verbs() -> list[Verb]:
    verbs = []
    for roles, english, german, french in _rows(_VERBS):
        subjects, objects = roles.split(">")
        verb = Verb(
            subjects=frozenset(subjects.split()),
            objects=frozenset(objects.split()),
            english=EnglishVerb(*english.split()),
            german=GermanVerb(*german.split()),
            french=_french_verb(french),
        )
        verbs.append(verb)
    return verbs


def _read_adverbials(table: str) -> list[Adverbial]:
    return [Adverbial(english, german, french) for english, german, french in _rows(table)]


NOUNS = _read_nouns()
ADJECTIVES = _read_adjectives()
VERBS = _read_verbs()
PLACES = _read_adverbials(_PLACES)
TIMES = {tense: _read_adverbials(table) for tense, table in _TIMES.items()}

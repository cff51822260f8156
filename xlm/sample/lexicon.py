"""The words of the synthetic sample, in English, German and French."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Noun:
    kind: str
    english: tuple[str, str]  # singular, plural
    german: tuple[str, str]
    german_gender: str
    french: tuple[str, str]
    french_gender: str


@dataclass(frozen=True)
class Adjective:
    kinds: frozenset[str]  # of the nouns that it suits
    english: str
    german: str
    french: tuple[str, str, str]  # masculine, feminine, masculine before a vowel
    french_first: bool


@dataclass(frozen=True)
class Verb:
    subjects: frozenset[str]
    objects: frozenset[str]  # empty if it takes none
    english: tuple[str, str, str]  # base, third person, past
    german: tuple[str, str, str]  # infinitive, third person, participle
    french: tuple[str, ...]  # je, il, nous, ils, participle, stem of the future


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
    "present": "today | heute | aujourd'hui\nnow | jetzt | maintenant\n"
    "every day | jeden Tag | chaque jour\nin summer | im Sommer | en été",
    "past": "yesterday | gestern | hier\nlast week | letzte Woche | la semaine dernière\n"
    "last year | letztes Jahr | l'année dernière\nthis morning | heute Morgen | ce matin",
    "future": "tomorrow | morgen | demain\nnext week | nächste Woche | la semaine prochaine\n"
    "next year | nächstes Jahr | l'année prochaine\ntonight | heute Abend | ce soir",
}


def _rows(table: str) -> list[list[str]]:
    """Split a table into rows of cells. A line that ends in | continues on the next."""
    lines = table.strip().replace("|\n", "|").split("\n")
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def _numbers(singular: str, plural: str = "") -> tuple[str, str]:
    return singular, plural or singular + "s"


def _noun(kind: str, english: str, german: str, french: str) -> Noun:
    german_forms, french_forms = _numbers(*german.split()[1:]), _numbers(*french.split()[1:])
    return Noun(kind, _numbers(*english.split()), german_forms, german[0], french_forms, french[0])


def _adjective(kinds: str, english: str, german: str, french: str) -> Adjective:
    masculine, feminine, *before_vowel = french.lstrip("<").split()
    forms = (masculine, feminine, before_vowel[0] if before_vowel else masculine)
    return Adjective(frozenset(kinds.split()), english, german, forms, french.startswith("<"))


def _verb(roles: str, english: str, german: str, french: str) -> Verb:
    subjects, objects = (frozenset(side.split()) for side in roles.split(">"))
    endings = ("e", "e", "ons", "ent", "é", "er")
    forms = french.split() if " " in french else [french[:-2] + ending for ending in endings]
    (base, third, past), (infinitive, er_form, participle) = english.split(), german.split()
    return Verb(
        subjects, objects, (base, third, past), (infinitive, er_form, participle), (*forms,)
    )


NOUNS = [_noun(kind, *row) for kind, table in _NOUNS.items() for row in _rows(table)]
ADJECTIVES = [_adjective(*row) for row in _rows(_ADJECTIVES)]
VERBS = [_verb(*row) for row in _rows(_VERBS)]
PLACES = _rows(_PLACES)  # each in English, German and French
TIMES = {tense: _rows(table) for tense, table in _TIMES.items()}

"""The files that translators have: XLIFF, gettext's PO, and workbooks."""

import datetime
import json
import sys
from pathlib import Path

import openpyxl
import pytest

import xlm
from tests.support import read_rows, write
from xlm.data.blocks import Findings
from xlm.data.files import read_lines
from xlm.data.formats import ReadOptions
from xlm.data.sniff import sniff_text
from xlm.data.sources import find_sources
from xlm.tables.csv_table import open_csv_table

PAIRS = [
    ('He said "yes", and left.', 'Er sagte "ja" und ging.'),
    ("The men are asleep.", "Die Männer schlafen."),
    ("Where is the station?", "Wo ist der Bahnhof?"),
]


def languages_of(path):
    return find_sources([path], ReadOptions())[0].languages


def lines_of(path):
    return list(read_lines(Path(path), sniff_text(Path(path), None)))


def records_of(path):
    return [tuple(json.loads(line).values()) for line in lines_of(path)]


# XLIFF


def xliff_1(body, languages='source-language="en" target-language="de"'):
    return write(
        "a.xlf",
        '<?xml version="1.0"?>\n<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2" '
        f'xmlns:sdl="sdl" xmlns:mq="MQXliff"><file {languages}><body>{body}</body></file></xliff>',
    )


def xliff_2(body):
    return write(
        "a.xliff",
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" '
        f'trgLang="de"><file id="f">{body}</file></xliff>',
    )


def unit(source, target, on_unit="", on_target=""):
    return (
        f"<trans-unit {on_unit}><source>{source}</source><target {on_target}>{target}</target>"
        "<note>A remark.</note><alt-trans><source>No.</source><target>Nein.</target></alt-trans>"
        "</trans-unit>"
    )


def test_xliff_1_names_its_languages():
    units = "".join(unit(*pair) for pair in PAIRS)
    path = xliff_1(f'<group>{units}</group><group translate="no">{unit("id", "id")}</group>')
    assert languages_of(path) == ("en", "de")
    assert read_rows(path) == PAIRS
    assert read_rows(f"de,en={path}") == [pair[::-1] for pair in PAIRS]
    with pytest.raises(xlm.DataError, match="no column for fr"):
        read_rows(f"en,fr={path}")


def test_xliff_without_a_target_language():
    path = xliff_1("".join(unit(*pair) for pair in PAIRS), 'source-language="en"')
    assert read_rows(path) == read_rows(f"en,de={path}") == PAIRS


def test_xliff_2_gives_a_pair_for_each_segment():
    path = xliff_2(
        '<unit id="1"><notes><note>A remark.</note></notes>'
        '<segment><source>Go <pc id="1">ho</pc>me.</source><target>Geh heim.</target></segment>'
        "<ignorable><source> </source></ignorable>"
        '<segment state="final"><source>One<ph id="2" subType="xlf:lb"/>two</source>'
        '<target>Eins<cp hex="000B"/>zwei</target></segment>'
        '<segment state="initial"><source>Wait.</source><target>Wait.</target></segment>'
        "<segment><source>Run.</source></segment></unit>"
    )
    expected = [("Go home.", "Geh heim."), ("One two", "Eins zwei"), ("Wait.", ""), ("Run.", "")]
    assert records_of(path) == expected


@pytest.mark.parametrize(
    ("on_unit", "on_target", "is_read"),
    [
        ("", 'state="translated"', True),
        ("", 'state="final" state-qualifier="mt-suggestion"', True),
        ('approved="yes"', 'state="needs-review-translation"', True),
        ('mq:status="ManuallyConfirmed"', "", True),
        ("", 'state="new"', False),
        ("", 'state="needs-review-translation"', False),
        ("", 'state="translated" state-qualifier="leveraged-mt"', False),
        ('mq:status="MachineTranslated"', "", False),
    ],
)
def test_only_confirmed_translations_are_read(on_unit, on_target, is_read):
    path = xliff_1(unit(*PAIRS[0]) + unit(*PAIRS[1], on_unit, on_target))
    findings = Findings()
    rows = read_rows(path, findings=findings)
    assert rows == [PAIRS[0], PAIRS[1] if is_read else (PAIRS[1][0], "")]
    assert any("1 translation(s)" in note for _, note in findings.notes) != is_read


def test_trados_segments_are_paired_by_id():
    def marked(texts):
        return " ".join(f'<mrk mtype="seg" mid="{n}">{text}</mrk>' for n, text in texts.items())

    deleted = '<mrk mtype="x-sdl-deleted">nicht </mrk>'
    path = xliff_1(
        "<trans-unit><source>Go. Stay. Run.</source>"
        f'<seg-source><g id="1">{marked({1: "Go.", 2: "Stay.", 3: "Run."})}</g></seg-source>'
        f"<target>{marked({2: f'Bleib {deleted}hier.', 1: 'Geh.', 3: 'Lauf.'})}</target>"
        '<sdl:seg-defs><sdl:seg id="1" conf="Translated" origin="mt"/>'
        '<sdl:seg id="2" conf="ApprovedSignOff"/><sdl:seg id="3" conf="Draft" origin="mt"/>'
        "</sdl:seg-defs></trans-unit>"
    )
    assert records_of(path) == [("Go.", "Geh."), ("Stay.", "Bleib hier."), ("Run.", "")]


# PO


def catalogue(entries, language="de", charset="UTF-8", plural="n != 1"):
    header = (
        f'# A comment.\n#, fuzzy\nmsgid ""\nmsgstr ""\n"Language: {language}\\n"\n'
        f'"Content-Type: text/plain; charset={charset}\\n"\n'
        f'"Plural-Forms: nplurals=2; plural={plural};\\n"\n\n'
    )
    return write("a.po", (header + entries).encode(charset))


def entries(pairs):
    text = ""
    for source, target in pairs:
        text += f"msgid {json.dumps(source)}\nmsgstr {json.dumps(target, ensure_ascii=False)}\n\n"
    return text


def test_po_is_english_and_its_headers_language():
    path = catalogue(entries(PAIRS))
    assert languages_of(path) == ("en", "de")
    assert read_rows(path) == read_rows(f"es,de={path}") == PAIRS
    assert read_rows(f"de,en={path}") == [pair[::-1] for pair in PAIRS]
    assert read_rows(f"de={path}") == [(de,) for _, de in PAIRS]
    with pytest.raises(xlm.DataError, match="no column for fr"):
        read_rows(f"en,fr={path}")
    assert read_rows("en,de=" + write("bare.po", entries(PAIRS))) == PAIRS


def test_po_entries():
    path = catalogue(
        'msgctxt "menu"\nmsgid "Open"\nmsgstr "Öffnen"\n\n'
        'msgctxt "state"\nmsgid "Open"\nmsgstr "Of\u2028fen"\n\n'
        'msgid ""\n"One\\n"\n"two"\nmsgstr ""\n"Eins\\n"\n"zw"\n"ei"\n\n'
        '#, fuzzy, c-format\n#| msgid "Safe"\nmsgid "Save"\nmsgstr "Sicher"\n\n'
        'msgid "Quit"\nmsgstr ""\n\n'
        'msgid "translator-credits"\nmsgstr "Jörg"\n\n'
        '#~ msgid "Old"\n#~ msgstr "Alt"\n'
    )
    assert records_of(path) == [
        ("Open", "Öffnen"),
        ("Open", "Of\u2028fen"),
        ("One two", "Eins zwei"),
        ("Save", ""),
        ("Quit", ""),
    ]


@pytest.mark.parametrize(
    ("rule", "forms"),
    [("n != 1", "ab"), ("0", "aa"), ("n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : 3", "bd"), ("EXPR", "ab")],
)
def test_po_plurals_follow_the_headers_rule(rule, forms):
    translations = "".join(f'msgstr[{n}] "{form}"\n' for n, form in enumerate("abcd"))
    path = catalogue(f'msgid "file"\nmsgid_plural "files"\n{translations}', plural=rule)
    assert records_of(path) == [("file", forms[0]), ("files", forms[1])]


@pytest.mark.parametrize(("charset", "text"), [("ISO-8859-2", "Učitel"), ("KOI8-R", "Учитель")])
def test_po_is_read_in_its_headers_charset(charset, text):
    assert records_of(catalogue(entries([("Teacher", text)]), charset=charset)) == [
        ("Teacher", text)
    ]


@pytest.mark.parametrize("entry", ['msgid "Go"\nmsgstr "Ge', 'msgid "Go"\nmsgid "Geh"\n'])
def test_a_damaged_po_is_named_by_its_line(entry):
    with pytest.raises(xlm.DataError, match=r"a\.po .*not valid PO.*line 10"):
        read_rows(catalogue(entry))


# Workbooks


def workbook(sheets, name="a.xlsx", hidden=(), merged=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        if title in hidden:
            sheet.sheet_state = "hidden"
    book.save(name)
    return name


@pytest.mark.parametrize("name", ["a.xlsx", "piped"])
def test_a_workbook_is_a_table(name):
    rows = [["Sentences, part 1"], [], ["No", "German", "English"]]
    for number, (en, de) in enumerate(PAIRS, start=1):
        rows += [[number, de.replace(" ", "\n", 1), en], []]
    path = workbook({"Sheet": rows}, name, merged=["A1:C1"])
    assert read_rows(f"en,de={path}") == PAIRS


def test_a_workbook_of_one_column_keeps_its_commas():
    texts = [(f"Yes,{word} is here",) for word in ("Ada", "Musa", "Jörg")]
    assert read_rows(workbook({"Sheet": texts})) == texts


def test_cells_are_read_as_a_spreadsheet_shows_them():
    row = [3, 0.1 + 0.2, datetime.datetime(2020, 2, 1), True, "007", "#REF!", "a\tb"]
    shown = '"3"\t"0.3"\t"2020-02-01"\t"TRUE"\t"007"\t""\t"a b"'
    assert lines_of(workbook({"Sheet": [row]})) == [shown]


def test_a_merged_cell_belongs_to_each_of_its_rows():
    rows = [["en", "de"], ["bank", "Ufer"], [None, "Bank"], ["tree", "Baum"]]
    path = workbook({"Sheet": rows}, merged=["A2:A3"])
    assert read_rows(path) == [("bank", "Ufer"), ("bank", "Bank"), ("tree", "Baum")]


def test_sheets_with_one_header_are_one_table():
    sheets = {
        "Start": [["Collected in 2020."], ["Ask Ada."]],
        "Mark": [["en", "de"], *PAIRS[:2]],
        "Luke": [["Part two"], ["DE", "EN"], PAIRS[2][::-1]],
        "Drafts": [["en", "de"], ["Wrong.", "Richtig."]],
    }
    findings = Findings()
    assert read_rows(workbook(sheets, hidden=["Drafts"]), findings=findings) == PAIRS
    assert (0, "reading the sheet(s) Mark, Luke, and not Start, Drafts") in findings.notes


@pytest.mark.parametrize(
    ("names", "header", "doubt"),
    [
        (("train", "test"), ["source", "target"], "test seems to be held out"),
        (("German", "French"), ["source", "target"], "named for different languages"),
        (("A", "B"), ["en", "fr"], "no header in common"),
    ],
)
def test_sheets_of_different_tables_get_a_question(names, header, doubt):
    sheets = {names[0]: [["source", "target"], *PAIRS], names[1]: [header, ["Go.", "Va."]]}
    with pytest.raises(xlm.DataError, match=doubt):
        read_rows(workbook(sheets))
    assert read_rows(workbook(sheets, hidden=names[1:])) == PAIRS


def test_a_workbook_that_is_cut_short_is_refused():
    whole = Path(workbook({"Sheet": PAIRS})).read_bytes()
    with pytest.raises(xlm.DataError, match="cut short"):
        read_rows(write("b.xlsx", whole[:-40]))


@pytest.mark.parametrize(("module", "extra"), [("polib", "po"), ("python_calamine", "xlsx")])
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    path = catalogue(entries(PAIRS)) if extra == "po" else workbook({"Sheet": PAIRS})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(xlm.DataError, match=rf"pip install '\.\[{extra}\]'"):
        read_rows(path)


# Commands


def test_generate_translates_the_sources_alone(models, pairs, cli):
    rows = [tuple(pair) for pair in pairs[:3]]
    command = "generate", "--checkpoint", models["translation"].path, "--beam", 1, "--input"
    _, expected, _ = cli(*command, write("a.en", "".join(f"{en}\n" for en, _ in rows)))
    inputs = [
        (xliff_1("".join(unit(en, "") for en, _ in rows)), "--columns", 1),
        (catalogue(entries(rows)), "--columns", 1),
        (workbook({"Sheet": [["en", "de"], *rows]}),),
    ]
    for arguments in inputs:
        _, output, error = cli(*command, *arguments)
        assert output == expected, error


def test_a_table_model_reads_a_workbook():
    path = workbook({"Sheet": [["city", "people"], ["Kano", 4100000], ["Bern, BE", 134000]]})
    table = open_csv_table(Path(path), None)
    assert table.header == ["city", "people"]
    assert [cells for _, cells in table.rows()] == [["Kano", "4100000"], ["Bern, BE", "134000"]]
    assert table.renamed({0: "town"}).startswith('town\t"people"\n"Kano"')

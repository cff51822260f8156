"""Whole tables as data: types, files, the snapshot, and writing names back."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest

import xlm
from tests.support import read_rows, write
from tests.tables.examples import CITIES
from xlm.data.blocks import Findings
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.tables.csv_table import open_csv_table
from xlm.tables.data import TableFormat
from xlm.tables.snapshot import snapshot
from xlm.tables.table import Table, as_table, holds_numbers, is_number


def spreadsheet(text, name="a.csv"):
    return open_csv_table(Path(write(name, text)), None)


def sources_of(path, **options):
    return find_sources([path], ReadOptions(**options), [TableFormat()])


def read(path, findings=None, **options):
    (source,) = sources_of(path, **options)
    tables = []
    for block in read_source(source, findings):
        tables += [part.table for part in block.payload if part]
    return tables


def test_numbers_are_known_in_any_notation():
    numbers = ["7", "-3", "−3.5", "3,5", ".5", "1,234", "1,234.50", "1.234,50", "1 234 567,8"]
    numbers += ["1'234.5", "12,34,567", "1e-3", "45%", "45 %", "$1,200", "12 €", "(300)", "١٬٢٣٤٫٥"]
    numbers += ["२०२३", "１２"]
    others = ["", "-", "12.05.2020", "2020-01-05", "1,2,3", "10.0.0.1", "1:30", "A4", "3rd", "1,"]
    others += ["1,234,5", "1.234.5", "2–1", "e", "inf"]
    assert [cell for cell in numbers if not is_number(cell)] == []
    assert [cell for cell in others if is_number(cell)] == []


def test_a_column_is_of_the_type_of_most_of_its_values():
    assert holds_numbers(["1", "", "N/A", "—", "2,5", "DNF"])
    assert not holds_numbers(["1", "Oslo", "Lyon"])
    assert not holds_numbers(["", "-"])
    assert Table.of("", ["a"], [["1\u202f234"], ["5\xa0000"]]).numeric == [True]


def test_cells_are_tidied_and_ragged_rows_are_filled_or_counted():
    rows = [
        ["a\nb ", 1.5, None],
        ["short"],
        [],
        ["x", "x", ""],
        ["1", "2", "3", "4"],
        ["", 0, np.nan],
    ]
    with pytest.warns(xlm.XLMWarning, match="more cells than the header are not read: 1"):
        table = as_table({"header": ["x", "x", ""], "rows": rows})
    assert table.rows == [["a b", "1.5", ""], ["short", "", ""], ["", "0", ""]]
    assert as_table({"header": ["a"], "rows": []}).rows == [[""]]
    assert as_table({"header": np.array(["a"]), "rows": np.array([[2]])}).rows == [["2"]]


def test_a_repeated_header_is_no_row_even_where_a_name_is_hidden():
    assert Table.of("", ["a", "<mask>"], [["a", "secret"], ["1", "2"]]).rows == [["1", "2"]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([], "one object"),
        ({"rows": []}, 'no list called "header"'),
        ({"header": "a,b", "rows": []}, 'no list called "header"'),
        ({"header": [], "rows": []}, "no columns"),
        ({"header": ["a"], "rows": ["text"]}, "not a list of cells"),
        ({"header": ["a"], "rows": [{"a": 1}]}, "not a list of cells"),
        ({"header": ["a"], "rows": [[["deep"]]]}, "a list or an object"),
        ({"header": ["a"], "rows": [["1", "2"]]}, "mostly rows with more cells"),
        ({"header": ["\ud800"], "rows": []}, "not valid Unicode"),
    ],
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(xlm.DataError, match=message):
        as_table(table)


@pytest.mark.parametrize(
    ("text", "header", "titles"),
    [
        ("city,people\nOslo,1\nLyon,2\n", ["city", "people"], []),
        ("Big cities\ncity,people\nOslo,1\nLyon,2\n", ["city", "people"], ["Big cities"]),
        ("Cities,,\n,,\na,b,c\nOslo,x,y\nLyon,x,y\n", ["a", "b", "c"], ["Cities"]),
        ("Cities,,\nland,2019,2020\nOslo,5,7\nLyon,1,9\n", ["land", "2019", "2020"], ["Cities"]),
        ("From,UN,,\na,b,c,d\nx,y,z,1\nx,y,z,2\n", ["a", "b", "c", "d"], ["From UN"]),
        ("Cities, towns\na,b,c,d\nx,y,z,w\nx,y,z,v\n", ["a", "b", "c", "d"], ["Cities towns"]),
        ("city,,\nOslo,x,1\nLyon,y,2\n", ["city", "", ""], []),
        ("a,b,,\nx,y,z,w\nx,y,z,v\n", ["a", "b", "", ""], []),
        (",,\nOslo,x,1\nLyon,y,2\n", ["", "", ""], []),
        (",,\na,b,c\nOslo,x,1\nLyon,y,2\n", ["a", "b", "c"], []),
        ("<mask>,\nOslo,x\nLyon,y\n", ["<mask>", ""], []),
        ("a;b\nOslo;1,5\nLyon;2,5\n", ["a", "b"], []),
        ("a,b\n1,Oslo,x\n2,Lyon,y\n", ["", "a", "b"], []),
        ("a,b\nOslo,x,1\nLyon,y,2\n", ["a", "b", ""], []),
        ("a,b,,\nOslo,1,,\nLyon,2,,\n", ["a", "b"], []),
        ("city,,\nOslo,,x\nLyon,y,z\n", ["city", "", ""], []),
        ("name,,\nEinstein,1879,1955\nCurie,1867,1934\n", ["name", "", ""], []),
        ("Heads,,\nland,code,2020\nNorway,NO,5\nPeru,PE,33\n", ["land", "code", "2020"], ["Heads"]),
        ("Towns, 2020\na,b,c\nOslo,x,1\nLyon,y,2\n", ["a", "b", "c"], ["Towns 2020"]),
        ('"a";"<mask>";""\n1;2;3\n4;5;6\n', ["a", "<mask>", ""], []),
        ('"a"\t"b"\n1\t2\n4\t5\n', ["a", "b"], []),
        ("a,b,c,d\nx,y\nx,y,z\n", ["a", "b", "c", "d"], []),
        ("city\nOslo\nLyon\n", ["city"], []),
        ("Cities,,\n,,\na,,c\nOslo,7,x\nLyon,5,y\n", ["a", "", "c"], ["Cities"]),
        ("Cities,,\n,,\na,,c\nOslo,,x\nLyon,z,y\n", ["a", "", "c"], ["Cities"]),
        ("Cities,,\na,,c\nOslo,7,x\nLyon,5,y\n", ["a", "", "c"], ["Cities"]),
        ("sep=;\na;;c\nOslo;1,5;x\nLyon;2,5;y\n", ["a", "", "c"], []),
        ("sep=|\na|b,c\nOslo|1,5\nLyon|2,5\n", ["a", "b,c"], []),
        ("```csv\na,b,c\nOslo,x,1\nLyon,y,2\n```\n", ["a", "b", "c"], []),
        ("price\n1,5\n2,25\n", ["price"], []),
        ("a,b\n1,5\n2,25\n", ["a", "b"], []),
    ],
)
def test_the_header_is_found(text, header, titles):
    csv_table = spreadsheet(text)
    assert (csv_table.header, csv_table.titles) == (header, titles)
    assert len(csv_table.read().rows) == 2


def test_long_files_hide_no_header_and_no_column():
    csv_table = spreadsheet("# made by a machine\n" * 30 + "a,b,\n" + "x,1,\n" * 300 + "x,1,late\n")
    assert csv_table.header == ["a", "b", ""]


def test_a_rare_long_row_adds_no_column_and_is_named():
    csv_table = spreadsheet("a,,c\nx,1,y\nx,2,y\nx,3,y,more\n")
    with pytest.warns(xlm.XLMWarning, match="not read: 1, the first on line 4 of a.csv"):
        assert csv_table.read().rows == [["x", "1", "y"], ["x", "2", "y"]]


def test_the_header_s_line_can_be_named():
    path = Path(write("a.csv", ",,\nOslo,x,y\nLyon,x,y\n"))
    assert open_csv_table(path, None).notes == ["line 2 is taken as the header: 'Oslo | x | y'"]
    assert open_csv_table(path, None, 1).renamed({0: "a"}) == "a,,\nOslo,x,y\nLyon,x,y\n"
    with pytest.raises(xlm.DataError, match="starts on line 9"):
        open_csv_table(path, None, 9)


def test_a_table_inside_a_record_leaves_the_record_what_it_is():
    path = write("a.jsonl", json.dumps({"text": "Some cities are here.", "table": CITIES}))
    assert read_rows(path, pairs=False) == [("Some cities are here.",)]


def test_a_file_s_name_and_title_are_its_context():
    text = 'Of 2020\ncity,note\nOslo,"two\nlines"\nLyon\nGraz,a,b\n' + "Porto,\n" * 5
    findings = Findings()
    (table,) = read(write("big_cities.de.csv", text), findings=findings)
    assert table.context == "big cities - Of 2020"
    assert table.rows[:3] == [["Oslo", "two lines"], ["Lyon", ""], ["Porto", ""]]
    assert "big_cities.de.csv, line 6" in "".join(findings.describe("", ["big_cities.de.csv"]))
    (first,) = sources_of(write("one.csv", text))
    (second,) = sources_of(write("two.csv", text))
    assert first.digest != second.digest


@pytest.mark.parametrize(("text", "message"), [(",,\n", "is empty"), ("a,b\n", "but no rows")])
def test_a_file_without_a_table_is_refused(text, message):
    with pytest.raises(xlm.DataError, match=message):
        spreadsheet(text)


def test_bad_lines_are_named_and_many_are_an_error():
    good = json.dumps(CITIES) + "\n"
    findings = Findings()
    assert len(read(write("a.jsonl", good * 5 + '{"header": ["a"]}\n'), findings=findings)) == 5
    assert findings.examples == {
        'the table has no list called "rows"': [(0, 6, '{"header": ["a"]}')]
    }
    with pytest.raises(xlm.DataError, match=r"line 2 \(the table is not a JSON object"):
        read(write("b.jsonl", good + "oops\n" * 5))


def test_columns_are_chosen_by_name_or_number():
    (table,) = read(write("a.jsonl", json.dumps(CITIES)), columns=("River", "1"))
    assert table.rows[0] == ["Akerselva", "Oslo"]
    with pytest.raises(xlm.DataError, match=r"no column 'z'. It has a, b"):
        read(write("a.csv", "a,b\n1,2\n"), columns=("z",))


@pytest.mark.parametrize(
    ("question", "planted", "others"),
    [
        ("When did the Red Lions win?", ["red lions", "1987"], ["red hawks", "the bears", "lions"]),
        ("What is the size of Lyon?", ["Lyon", "7"], ["is the capital of Norway", "a lot", "Oslo"]),
        ("誰在上海工作？", ["上海市", "王"], ["北京市", "海口市", "上饶"]),
        ("ใครอยู่ที่เชียงใหม่", ["เชียงใหม่", "ก"], ["เชียงราย", "ภูเก็ต", "ขอนแก่น"]),
        ("서울에서 누가 삽니까", ["서울", "김"], ["부산", "울산", "서산"]),
        ("काठमाडौं २०२३ मा", ["काठमाडौं", "2023"], ["पोखरा", "काठ", "धरान"]),
        ("कास्कीको जनसंख्या कति छ?", ["कास्की", "x"], ["ललितपुर", "झापा", "इलाम"]),
        ("Kuka asuu Oslossa?", ["Oslo", "x"], ["Osaka", "Turku", "Os"]),
        ("Who lives in Parish?", ["Parish", "x"], ["Paris", "Pari", "Rome"]),
    ],
)
def test_the_snapshot_finds_a_planted_row(question, planted, others):
    rows = [[others[n % 3], str(n)] for n in range(300)]
    rows.insert(217, planted)
    table = Table.of(question, ["a", "b"], rows)
    assert snapshot(table, 3)[0] == planted
    assert snapshot(table, 1)[0][0] == planted[0]


def test_one_row_is_made_of_each_column_s_best_cell():
    table = as_table(CITIES).with_context("Is Graz on the Douro, in France?")
    ((city, country, people, river),) = snapshot(table, 1)
    assert (city, country, river) == ("Graz", "France", "Douro")
    assert people


@pytest.mark.parametrize("height", [1, 3])
def test_the_snapshot_ignores_the_order_of_rows(height):
    rows = [[str(n % 7), str(n % 3)] for n in range(40)]
    shuffled = random.Random(0).sample(rows, len(rows))
    expected = snapshot(Table.of("?", ["a", "b"], rows), height)
    assert snapshot(Table.of("?", ["a", "b"], shuffled), height) == expected


@pytest.mark.parametrize("name", ["=1+1", "+/-", "-2", "@SUM(A1)", " =x", "＝x", 'a;"=cmd', "a,=b"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_written_name_is_no_formula(name, delimiter):
    text = "a|<mask>\nx|1\ny|2\n".replace("|", delimiter)
    header = spreadsheet(text).renamed({1: name}).splitlines()[0]
    assert len(next(csv.reader([header], delimiter=delimiter))) == 2
    for other in ",;\t":  # as a program in another country would split it
        cells = next(csv.reader(io.StringIO(header), delimiter=other))
        assert not any(cell.strip(' "').startswith(tuple("=+-@＝")) for cell in cells)


def test_renaming_leaves_all_else_as_it_was():
    before = "A title\r\n\r\n"
    after = '"x",  1,e\u0301\r\n\r\n=A1,2,"q"'
    csv_table = spreadsheet(f'\ufeff{before}"two\r\nlines",, -c,"d"\r\n{after}')
    assert csv_table.renamed({1: "a, b"}) == f'{before}"two\r\nlines","a, b", -c,"d"\r\n{after}'
    assert not csv_table.is_plain_utf8
    assert spreadsheet("sep=;\na;\nx;1\n").renamed({1: "b"}) == "sep=;\na;b\nx;1\n"


@pytest.mark.parametrize("name", ['say "hi"', "a,b", "a;b", "Größe"])
def test_a_written_name_reads_back_as_it_was(name):
    assert spreadsheet(spreadsheet("a,<mask>\nx,1\n").renamed({1: name})).header == ["a", name]


def test_r_s_row_numbers_get_a_cell_in_the_header():
    csv_table = spreadsheet("a,b\n1,Oslo,x\n2,Lyon,y\n")
    assert csv_table.renamed({0: "row"}) == "row,a,b\n1,Oslo,x\n2,Lyon,y\n"

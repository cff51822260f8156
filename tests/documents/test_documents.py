"""Documents keep their form: only their text changes."""

import json
from pathlib import Path

import polib
import pytest
from lxml import etree

import xlm
from tests.support import read_rows, write

SRT = """\
7
00:00:01,000 --> 00:00:02,500 X1:10 X2:20
{\\an8}The <i>red</i> dog
sees the cat.

9
00:00:03,000 --> 00:00:04,000
- Tom eats.
- Mary sleeps.

10
00:00:05,000 --> 00:00:06,000
♪ 1984 ♪
"""
SRT_TRANSLATED = (
    SRT.replace("The <i>red</i> dog\nsees the cat.", "El perro <i>rojo</i>\nve el gato.")
    .replace("eats", "come")
    .replace("sleeps", "duerme")
)
VTT = """\
WEBVTT - The dog

NOTE The cat eats.

STYLE
::cue { color: red }

The dog
00:01.000 --> 00:02.000 align:start line:0
<v The Cat>The bird eats &amp; sleeps.</v>
"""
HTML = """\
<!DOCTYPE html>
<html><head><title>The dog runs.</title>
<style>p::after { content: "The dog" }</style><script>if (a<b) f("The cat eats.")</script></head>
<body class=x>
  <!-- The bird eats. -->
  <p>
    The <a href="/dog?a=1&amp;b=2" title='The dog'>red</a>
    dog runs. The cat sees <code>the <b>dog</b></code>.
  <p>Tom eats.<br>Mary sees &lt;b&gt;.</p>
  <pre>The dog runs.</pre><div translate=no><p>The dog runs.</div><li>The horse sleeps.
"""
HTML_TRANSLATED = """\
<!DOCTYPE html>
<html><head><title>El perro corre.</title>
<style>p::after { content: "The dog" }</style><script>if (a<b) f("The cat eats.")</script></head>
<body class=x>
  <!-- The bird eats. -->
  <p>
    El perro <a href="/dog?a=1&amp;b=2" title='The dog'>rojo</a> corre. El gato ve <code>the <b>dog</b></code>.
  <p>Tom come.<br>Mary ve &lt;b&gt;.</p>
  <pre>The dog runs.</pre><div translate=no><p>The dog runs.</div><li>El caballo duerme.
"""  # noqa: E501
XLIFF_1 = """\
<?xml version='1.0' encoding='UTF-8'?>
<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">
  <file source-language="en-GB" target-language="es-MX"><body>
    <!-- A comment -->
    <trans-unit id="1">
      <source>The <g id="1">red</g> dog sees <x id="2"/>.</source>{0}
      <note>The cat</note>
    </trans-unit>
    <trans-unit id="2"><source>Tom eats.</source>{1}</trans-unit>
    <trans-unit id="3"><source>The cat eats.</source><target>Mío</target></trans-unit>
    <trans-unit id="4" translate="no"><source>The cat eats.</source></trans-unit>
  </body></file>
</xliff>
"""
MARKED = '<target state="needs-review-translation" state-qualifier="mt-suggestion">'
XLIFF_2 = """\
<?xml version='1.0' encoding='UTF-8'?>
<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"{0}>
<file id="f"><unit id="u"><segment{1}><source>The <pc id="1">cat</pc> eats.</source>{2}</segment>
</unit></file></xliff>
"""
PO = r"""
msgid ""
msgstr ""
"Language: es\n"
"Plural-Forms: nplurals=3; plural=n==1 ? 0 : n==2 ? 1 : 2;\n"

#: a.c:1
#, c-format
msgid "The dog sees %s.\n"
msgstr ""

msgid "The cat eats."
msgstr "Mío"

msgid "The bird eats."
msgid_plural "The bird eats %d fish."
msgstr[0] ""
msgstr[1] ""

msgid "translator-credits"
msgstr ""
"""


def translated(toy, name, content, **options):
    return toy.translate_document(write(name, content), **options)


@pytest.mark.parametrize("name", ["a.srt", "a.txt"])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_subrip(toy, name, mark, newline):
    def saved(text):
        return (mark + text.replace("\n", newline)).encode()

    assert translated(toy, name, saved(SRT)) == saved(SRT_TRANSLATED)


def test_webvtt(toy):
    expected = VTT.replace("The bird eats &amp; sleeps", "El pájaro come &amp; duerme")
    assert translated(toy, "a.vtt", VTT).decode() == expected


@pytest.mark.parametrize(
    ("page", "translation"),
    [
        ("<a>Dog</a><a>Cat</a> | <a>Red fish</a>", "<a>Perro</a><a>Gato</a> | <a>Pez rojo</a>"),
        ("Tom sees the dog<sup><a>a1</a></sup>.", "Tom ve el perro<sup><a>a1</a></sup>."),
    ],
)
def test_menus_and_footnotes_are_no_part_of_a_sentence(toy, page, translation):
    assert translated(toy, "a.html", page).decode() == translation


def test_html(toy):
    assert translated(toy, "a.html", HTML).decode() == HTML_TRANSLATED


@pytest.mark.parametrize(
    ("charset", "bird"), [("windows-1252", b"p\xe1jaro"), ("ascii", b"p&#225;jaro")]
)
def test_a_page_stays_in_the_encoding_that_it_declares(toy, charset, bird):
    head = f'<meta charset="{charset}"><p>'.encode()
    assert translated(toy, "a.htm", head + b"The bird eats.") == head + b"El " + bird + b" come."


def test_xliff_1(toy):
    output = translated(toy, "a.xlf", XLIFF_1.format("", '<target state="new"/>'))
    first = f'\n      {MARKED}El perro <g id="1">rojo</g> ve <x id="2"/>.</target>'
    assert output.decode() == XLIFF_1.format(first, f"{MARKED}Tom come.</target>")
    # A machine's translations must not come back as training data.
    assert [row for row in read_rows(write("b.xlf", output)) if all(row)] == [
        ("The cat eats.", "Mío")
    ]


def test_xliff_1_with_segments(toy):
    marks = '<mrk mtype="seg" mid="1">{}</mrk> <mrk mtype="seg" mid="2">{}</mrk>'
    segmented = f"<seg-source>{marks.format('Tom eats.', 'Mary runs.')}</seg-source>"
    output = translated(toy, "a.xlf", XLIFF_1.format("", segmented)).decode()
    assert f"{segmented}{MARKED}{marks.format('Tom come.', 'Mary corre.')}</target>" in output


def test_xliff_2(toy):
    target = '<target>El <pc id="1">gato</pc> come.</target>'
    expected = XLIFF_2.format(' trgLang="es"', ' state="initial" subState="xlm:mt"', target)
    assert translated(toy, "a.xliff", XLIFF_2.format("", "", "")).decode() == expected


def test_xliff_opens_no_other_file(toy):
    secret = Path(write("secret", "The dog runs.")).resolve()
    document = XLIFF_2.format("", "", "").replace("eats", "&a; eats")
    document = document.replace("<xliff", f'<!DOCTYPE xliff [<!ENTITY a SYSTEM "{secret}">]><xliff')
    output = translated(toy, "a.xlf", document)
    assert b"come" in output
    assert b"runs" not in output and b"corre" not in output


def test_xliff_stays_well_formed_whatever_the_network_writes(toy):
    output = translated(
        toy, "a.xlf", XLIFF_1.format("", ""), lexicon_weight=0, temperature=5, seed=1
    )
    target = etree.fromstring(output).find(".//{*}target")
    assert sorted(element.get("id") for element in target.iterdescendants()) == ["1", "2"]


def test_po(toy):
    message, done, plural, credits = polib.pofile(translated(toy, "a.po", PO).decode())
    assert (message.msgstr, sorted(message.flags)) == ("El perro ve %s.\n", ["c-format", "fuzzy"])
    assert (message.occurrences, message.tcomment) == ([("a.c", "1")], "Machine translation by xlm")
    assert (done.msgstr, done.fuzzy, credits.msgstr) == ("Mío", False, "")
    several = "El pájaro come %d pez."
    assert plural.msgstr_plural == {0: "El pájaro come.", 1: several, 2: several}


def test_plain_text(toy):
    text = "\ufeffThe dog runs.\r\n\r\n  Tom eats."
    assert translated(toy, "a.txt", text).decode() == "\ufeffEl perro corre.\r\n\r\n  Tom come."


def test_the_command_writes_a_document_or_its_rows(toy, cli):
    command = ["generate", "--checkpoint", toy.path, "--input", write("a.srt", SRT)]
    assert cli(*command)[:2] == (0, SRT_TRANSLATED)
    assert cli(*command, "--output", "b.srt")[0] == 0
    assert Path("b.srt").read_text("utf-8") == SRT_TRANSLATED
    row = json.loads(cli(*command, "--format", "jsonl")[1].splitlines()[1])
    assert (row["source"], row["text"]) == (
        "- Tom eats.\n- Mary sleeps.",
        "- Tom come.\n- Mary duerme.",
    )
    assert cli(*command, "--output", "a.srt")[0] == 2


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.srt", "The dog runs.\n", {}, "line 1: this is no cue"),
        ("a.vtt", VTT + "\n1:2 --> 3:4\nTom eats.\n", {}, "2 lines of times, but 1 cues"),
        ("a.xlf", XLIFF_1[:-20], {}, "cut short"),
        ("a.po", PO, {"to": "en"}, "is to be in es, and not in en"),
        ("a.po", PO.replace(": es", ": fr"), {}, "is to be in fr, and this model knows"),
        ("a.srt", SRT, {"num_samples": 2}, "one whole translation"),
        ("a.docx", b"PK\x03\x04", {}, "not text"),
    ],
    ids=range(7),
)
def test_a_bad_document_is_refused(toy, name, content, options, message):
    with pytest.raises(xlm.XLMError, match=message):
        translated(toy, name, content, **options)

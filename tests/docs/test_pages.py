"""What the manual says outside its examples: links, flags, the reference and the worked example."""

import re
import runpy

import pytest

from tests.docs.pages import PAGES, blocks_of, commands_in, prose_of, words_of, xlm_arguments
from tests.support import ROOT, write
from xlm.sample import sample_pairs
from xlm.training import auto

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        anchors.add(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return anchors


def links_of(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert {f"docs/{page.name}" for page in pages} <= set(links_of(readme))


def test_the_reference_of_options_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_options.py"))
    assert script["current_page"]() == script["PAGE"].read_text("utf-8")


def test_no_flag_has_two_defaults_in_the_reference():
    rows = prose_of(ROOT / "docs/options.md").splitlines()
    assert not [row for row in rows if row.count("(default:") > 1]


@every_page
def test_the_flags_in_the_text_exist(page):
    reference = prose_of(ROOT / "docs/options.md")
    flags = {"--help", "--no-", *re.findall(r"^\| `(--[a-z-]+)", reference, re.MULTILINE)}
    flags |= {"--no-" + name.removeprefix("--") for name in flags}
    # A page may also speak of the flags of torchrun, a benchmark or its own task.
    for block in blocks_of(page):
        flags.update(re.findall(r"--[a-z-]+", block.text))

    mentioned = set()
    for code in re.findall(r"`[^`]+`", prose_of(page)):
        mentioned.update(re.findall(r"--[a-z-]+", code))
    assert mentioned <= flags


@pytest.mark.slow
def test_the_worked_example_is_what_its_command_chooses(cli, monkeypatch):
    """The rules go by the text's size, so any pairs of Multi30k's size will do."""
    monkeypatch.setattr(auto.Machine, "of", lambda _: auto.Machine())  # the example's CPU
    blocks = blocks_of(ROOT / "docs/defaults.md")
    (header_line,) = [block.text.strip() for block in blocks if block.language == "text"]
    size = 1e6 * float(re.search(r"([\d.]+) MB", header_line)[1])

    pairs = sample_pairs(("en", "de"), 50, seed=1)
    english = "".join(f"{source}\n" for source, _ in pairs)
    german = "".join(f"{target}\n" for _, target in pairs)
    repeats = round(size / len((english + german).encode()))
    write("train.en", english * repeats)
    write("train.de", german * repeats)
    valid = sample_pairs(("en", "de"), 20, seed=2)
    write("val.en", "".join(f"{source}\n" for source, _ in valid))
    write("val.de", "".join(f"{target}\n" for _, target in valid))

    command = commands_in(blocks[0])[0]
    status, _, errors = cli(*xlm_arguments(words_of(command)), "--device", "cpu")
    assert status == 0, errors
    assert header_line in errors

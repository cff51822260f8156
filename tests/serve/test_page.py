"""The page, in Chromium. With XLM_SCREENSHOTS set to a folder, pictures of it go there."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import xlm
from tests.documents.test_documents import SRT, SRT_TRANSLATED
from tests.serve.serving import serving
from tests.support import SPECK, write
from tests.toy_translator import partly_unknown_pairs, train_toy

pytestmark = pytest.mark.slow

SIZES = {"wide": (1280, 720), "narrow": (360, 740)}


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)
        self.wait(lambda: self["input"].get_attribute("placeholder"))

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def wait(self, condition):
        return WebDriverWait(self.browser, 30, 0.05).until(lambda _: condition())

    def paste(self, text):
        """The driver cannot type emoji."""
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.browser.execute_script(script, self["input"], text)

    def shows(self, text):
        self.wait(lambda: text in self["output"].text)

    def fits_each_screen(self, name):
        for size, (width, height) in SIZES.items():
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            assert (
                self.browser.execute_script("return document.documentElement.scrollWidth") <= width
            )
            is_beside = self["answer"].rect["x"] > self["input"].rect["x"] + 100
            assert is_beside == (size == "wide")
            if os.environ.get("XLM_SCREENSHOTS"):
                self.browser.save_screenshot(
                    Path(os.environ["XLM_SCREENSHOTS"]) / f"{name}-{size}.png"
                )


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        assert not os.environ.get("XLM_NEEDS_BROWSER"), "chromium or chromedriver is missing"
        pytest.skip("it needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    switches = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for switch in [*switches.split(), "disable-component-update", "disable-sync"]:
        options.add_argument(f"--{switch}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    valid = partly_unknown_pairs()
    with serving(train_toy(tmp_path_factory.mktemp("served"), valid=valid)) as address:
        yield address


def test_typing_marking_and_swapping(browser, url):
    page = Page(browser, url)
    page["input"].send_keys("The dog runs.")
    page.shows("El perro corre.")
    assert not page["legend"].is_displayed()
    page["swap"].click()
    page.shows("The dog runs.")
    page["swap"].click()

    page.paste("😀 The black cat jumps. The bear swims.\n\nTom sees https://a.org/" + "b" * 80)
    page.shows("https://a.org/")
    doubtful, *_ = [mark.text for mark in page["output"].find_elements("tag name", "mark")]
    assert doubtful.startswith("El bear ") and doubtful.endswith(".")
    assert page["legend"].is_displayed()
    page.fits_each_screen("translator")
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert loaded and all(address.startswith(url) for address in loaded)


def test_text_stays_text(browser, url):
    page = Page(browser, url)
    page.paste('<img src=x onerror="document.title=1"> Tom eats.')
    page.shows('<img src=x onerror="document.title=1"> Tom come.')
    assert not page["output"].find_elements("tag name", "img")


def test_each_line_has_the_direction_of_its_script(browser, url):
    page = Page(browser, url)
    page.paste("Tom eats.\nمرحبا بالعالم.")
    page.shows("مرحبا")
    lefts = browser.execute_script(
        """const range = document.createRange();
        range.selectNodeContents(arguments[0]);
        return [...range.getClientRects()].filter(r => r.width > 20).map(r => r.left)""",
        page["output"],
    )
    box = page["output"].rect
    assert lefts[0] < box["x"] + 30
    assert lefts[-1] > box["x"] + box["width"] / 2
    page.fits_each_screen("right-to-left")


def test_a_chosen_or_dropped_document(browser, url, tmp_path):
    page = Page(browser, url)
    behaviour = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
    page["file"].send_keys(write(tmp_path / "film.srt", SRT))
    page.wait((tmp_path / "film.es.srt").exists)
    assert (tmp_path / "film.es.srt").read_text("utf-8") == SRT_TRANSLATED

    browser.execute_script(
        """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["%PDF-"], "<b>.pdf"));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}))"""
    )
    page.wait(lambda: "<b>.pdf is not text" in page["status"].text)


@pytest.mark.parametrize(
    ("task", "prompt", "shown"),
    [
        ("masked", "The <mask> runs.", "%"),
        ("classify", "A dog.", "%"),
        ("tag", "We sleep in the garden.", "LOC"),
    ],
)
def test_other_kinds_of_model(browser, task, prompt, shown):
    with serving(xlm.train(**SPECK, task=task, max_update=200)) as address:
        page = Page(browser, address)
        assert not page["languages"].is_displayed()
        page["input"].send_keys(prompt)
        page["run"].click()
        page.shows(shown)
        page.fits_each_screen(task)

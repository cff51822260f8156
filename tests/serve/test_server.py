import asyncio
import logging
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from libretranslatepy import LibreTranslateAPI

import xlm
from tests.documents.test_documents import SRT, SRT_TRANSLATED
from tests.serve.serving import call, serving
from tests.support import write
from tests.toy_translator import toy_pairs
from xlm.serve.batching import Batcher, QueueFull

ASK = {"q": "The dog runs.", "source": "en", "target": "es"}


@pytest.fixture(scope="module")
def url(toy):
    with serving(toy, max_characters=1000, allow_origin="https://friend.example") as address:
        yield address


def test_libretranslatepy_works(url):
    client = LibreTranslateAPI(url)
    assert client.translate("The dog runs. Tom eats.", "en", "es") == "El perro corre. Tom come."
    assert client.translate("El pájaro come.", "auto", "en") == "The bird eats."
    assert client.detect("El gato negro come.")[0] == {"confidence": 100.0, "language": "es"}
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["es"]},
        {"code": "es", "name": "Spanish", "targets": ["en"]},
    ]
    assert call(f"{url}/health")[:2] == (200, {"status": "ok"})


def test_a_list_of_html_in_any_language(url):
    texts = ["<p>The <b>red</b> dog runs.</p>", "<p>El gato negro come.</p>", ""]
    fields = {"q": texts, "source": "auto", "target": "es-MX", "format": "html", "api_key": "x"}
    status, answer, _ = call(f"{url}/translate", fields)
    assert status == 200
    assert answer["translatedText"] == ["<p>El perro <b>rojo</b> corre.</p>", *texts[1:]]
    assert [row["language"] for row in answer["detectedLanguage"][:2]] == ["en", "es"]


def test_alternatives(url):
    _, answer, _ = call(f"{url}/translate", ASK | {"alternatives": 2})
    assert answer["translatedText"] == "El perro corre."
    assert len({answer["translatedText"], *answer["alternatives"]}) == 3


def test_a_form_may_leave_its_text_unescaped(url):
    answer = call(f"{url}/translate", "q=El pájaro come.&source=es&target=en".encode())[1]
    assert answer == {"translatedText": "The bird eats."}


def test_a_multipart_form(url):
    parts = [
        f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{ASK[name]}\r\n'
        for name in ASK
    ]
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    answer = call(f"{url}/translate", "".join([*parts, "--b--\r\n"]).encode(), **headers)[1]
    assert answer == {"translatedText": "El perro corre."}


def test_a_document(url):
    address = f"{url}/api/document?name=a.srt&source=en&target=es"
    assert call(address, SRT.encode("utf-16"))[:2] == (200, SRT_TRANSLATED.encode())
    assert call(address, b"%PDF-1.4")[:2] == (
        400,
        {"error": "a.srt is not text: it is a PDF. Extract its text first."},
    )


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (ASK | {"q": None}, 400, "q must be"),
        (ASK | {"q": [1]}, 400, "q must be"),
        (ASK | {"q": "\ud800"}, 400, "not valid Unicode"),
        (ASK | {"target": "fr"}, 400, "target must be one of en, es"),
        (ASK | {"source": ["en"]}, 400, "source must be one of auto, en, es"),
        (b"q=p%E1jaro&source=es&target=en", 400, "not UTF-8"),
        (ASK | {"format": "pdf"}, 400, "format must be"),
        (ASK | {"alternatives": 1000}, 400, "from 0 to 9"),
        (b'{"q": ', 400, "not valid JSON"),
        (ASK | {"q": "a" * 1001}, 413, "takes 1,000 at once"),
        (ASK | {"q": [""] * 1001}, 413, "takes 1,000 at once"),
        (b"a" * 20_000, 413, "bytes"),
    ],
    ids=range(12),
)
def test_a_bad_request_gets_a_clear_error(url, body, status, message):
    answer = call(f"{url}/translate", body)
    assert answer[0] == status
    assert message in answer[1]["error"]


def test_only_its_own_page_and_allowed_sites_may_use_it(url):
    assert url.startswith("http://127.0.0.1:")
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Host": "other.example"},
    ):
        assert call(f"{url}/translate", ASK, **headers)[0] == 403
    status, _, headers = call(f"{url}/translate", ASK, Origin=url)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)
    status, _, headers = call(f"{url}/translate", ASK, Origin="https://friend.example")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://friend.example")
    assert "frame-ancestors 'none'" in call(url)[2]["Content-Security-Policy"]


def test_concurrent_clients_get_their_own_answers(url):
    pairs = toy_pairs()[:48]

    def translate(pair):
        return call(f"{url}/translate", ASK | {"q": pair[0]})[1]["translatedText"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(translate, pairs)) == [target for _, target in pairs]


def test_a_failure_logs_no_text(url, monkeypatch, caplog):
    def fail(self, texts, **options):
        raise ValueError(texts)

    monkeypatch.setattr(xlm.Model, "translations", fail)
    with caplog.at_level(logging.DEBUG):
        status, answer, _ = call(f"{url}/translate?q=dog", ASK)
    assert (status, list(answer)) == (500, ["error"])
    assert "ValueError" in caplog.text
    assert "dog" not in caplog.text


def test_a_glossary_holds_for_all_requests_and_a_bad_one_stops_the_start(toy):
    with serving(toy, glossary=write("a.tsv", "dog\tcan\n")) as url:
        assert call(f"{url}/translate", ASK)[1] == {"translatedText": "El can corre."}
        with pytest.raises(xlm.OptionError, match="Choose another --port"):
            toy.server(port=int(url.rpartition(":")[2]))
    with pytest.raises(xlm.DataError, match="no such file"):
        toy.server(port=0, glossary="missing.tsv")


def test_another_kind_of_model_does_what_generate_does(models):
    with serving(models["masked"]) as url:
        answer = call(f"{url}/api/generate", {"q": "The <mask> runs."})[1]
        assert answer["text"] == models["masked"].generate("The <mask> runs.")
        assert call(f"{url}/languages")[1] == []
        assert call(f"{url}/translate", ASK | {"target": "de"})[0] == 400


@pytest.mark.slow
def test_the_command_serves_until_it_is_interrupted(toy):
    command = [sys.executable, "-m", "xlm", "serve", str(toy.path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            assert call(f"{url}/translate?q=dog", ASK)[1] == {"translatedText": "El perro corre."}
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)


# The batcher


def run_together(batcher, *requests):
    async def gather():
        calls = [batcher(key, texts) for key, texts in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def test_requests_share_a_batch_but_not_a_failure():
    batches = []

    def answer(key, texts):
        batches.append(texts)
        assert threading.current_thread() is not threading.main_thread()
        return [key * int(text) for text in texts]

    assert run_together(Batcher(answer, 9), (1, "12"), (2, "3"), (1, "4")) == [[1, 2], [6], [4]]
    assert batches == [["1", "2", "4"], ["3"]]
    good, bad = run_together(Batcher(answer, 9), (1, "1"), (1, "x"))
    assert (good, type(bad)) == ([1], ValueError)


def test_a_long_request_keeps_nobody_waiting_and_the_queue_is_bounded():
    keys = []

    def answer(key, texts):
        keys.append(key)
        return texts

    long = ["a" * 1000] * 12
    results = run_together(Batcher(answer, 2), ("long", long), ("short", ["b"]), ("late", ["c"]))
    assert (results[:2], type(results[2])) == ([long, ["b"]], QueueFull)
    assert keys == ["long", "short", "long", "long"]

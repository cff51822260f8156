import json
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager


@contextmanager
def serving(model, **options):
    """Yield the address of a server on a free port of this machine."""
    server = model.server(port=0, **options)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


def call(url, body=None, **headers):
    """Return the status, the answer and its headers. A dict is sent as JSON."""
    if isinstance(body, dict):
        body = json.dumps(body).encode()
        headers["Content-Type"] = "application/json"
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read()
    is_json = response.headers.get_content_type() == "application/json"
    return response.status, json.loads(content) if is_json else content, response.headers

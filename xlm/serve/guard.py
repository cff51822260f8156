"""Keeping other sites' pages from using the server, and users' text out of its log."""

import ipaddress
import logging
import traceback
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xlm.serve.options import ServeOptions

log = logging.getLogger(__name__)

_HEADERS = {
    # Even if a text became markup, it could load and run nothing.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def error_response(status: int, message: str) -> JSONResponse:
    headers = {"Retry-After": "1"} if status == 429 else None
    return JSONResponse({"error": message}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, options: ServeOptions, host_names: set[str]) -> None:
        """`host_names` are those under which this machine is known."""
        self._app = app
        self._origins = options.origins
        self._host_names = host_names | {urlsplit(origin).hostname for origin in self._origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(Headers(scope=scope))
        if refusal:
            await error_response(403, refusal)(scope, receive, send_with_headers)
            return
        try:
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            # Its message may quote the text, so only its kind and its place are logged.
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, place)
            response = error_response(500, "the server has failed; its log says where.")
            await response(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        # A site can point a name of its own at this machine, and then counts as the same origin.
        if not self._is_own(host):
            return f"this server is not {host}. Start it with --allow-origin http://{host}."
        origin = headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != host and origin not in self._origins:
            return f"pages of {origin} may not use this server. Start it with --allow-origin."
        return None

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._host_names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

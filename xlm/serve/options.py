"""The options of `xlm serve`."""

import re

from xlm.config.fields import Options, option
from xlm.errors import OptionError, require

# The options of `generate` that a server takes, for all requests.
DECODING = ("adapter", "template", "glossary", "beam", "max_new_tokens", "batch_size")


def require_server() -> None:
    for module in ("starlette", "uvicorn", "python_multipart"):
        require(module, "xlm serve", "serve")


class ServeOptions(Options):
    # fmt: off
    host: str = option(
        "127.0.0.1", "address to listen on; with 0.0.0.0, anyone who can reach this machine can "
        "use the model", "H", group="Server")
    port: int = option(5000, "port to listen on; 0 takes a free one", "P", least=0, most=65535)
    allow_origin: tuple[str, ...] = option(
        (), "sites whose pages may use the server, or under whose name a proxy serves it, as in "
        "https://example.org", "ORIGIN")
    max_characters: int = option(200_000, "most text in one request or document", "N", least=1)
    max_queue: int = option(256, "most requests that wait; more get status 429", "N", least=1)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        for origin in self.allow_origin:
            if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", origin):
                raise OptionError(
                    f"--allow-origin {origin}: give a scheme and a host, as in https://example.org."
                )

    @property
    def origins(self) -> list[str]:
        """Those of --allow-origin, as a browser sends them."""
        return [origin.lower().removesuffix("/") for origin in self.allow_origin]

"""Listening on a port, and running the app there."""

import logging
import socket
from collections.abc import Mapping
from typing import Any

import uvicorn

from xlm.errors import OptionError
from xlm.serve.app import Model, build_app
from xlm.serve.options import ServeOptions

_SPARE_CONNECTIONS = 512  # beyond --max-queue: idle ones, and those that are being refused


class Server:
    def __init__(self, model: Model, options: ServeOptions, decoding: Mapping[str, Any]) -> None:
        """It has its port from now on, and answers once it runs."""
        machine = socket.gethostname().lower()
        names = {"localhost", options.host.lower(), machine, f"{machine}.local"}
        app = build_app(model, options, decoding, names)
        is_ipv6 = ":" in options.host
        try:
            family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
            self._socket = socket.create_server((options.host, options.port), family=family)
        except OSError as error:
            raise OptionError(
                f"cannot listen on {options.host}, port {options.port}: {error.strerror}. "
                "Choose another --port or --host."
            ) from None
        host = f"[{options.host}]" if is_ipv6 else options.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        # The access log would show the text of a request that has it in its address.
        logging.getLogger("uvicorn.access").disabled = True
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            ws="none",
            server_header=False,
            limit_concurrency=options.max_queue + _SPARE_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        """Answer until Ctrl-C, or until another thread calls `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

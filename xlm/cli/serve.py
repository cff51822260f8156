"""`xlm serve`. What needs torch is imported only once it runs, so that --help is quick."""

import logging
import warnings
from contextlib import suppress
from typing import Any

from xlm.cli.common import CHECKPOINT_HELP, add_model_arguments, open_model, options_in
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.errors import XLMWarning
from xlm.serve.options import DECODING, ServeOptions, require_server

log = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT [--host H] [--port P] [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_options(ServeOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)
    parser.add_options(GenerateOptions, only=DECODING)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, ServeOptions)
    decoding = {name: flags[name] for name in DECODING if name in flags}
    GenerateOptions.of(decoding)
    require_server()

    server = open_model(flags).server(**options.to_dict(), **decoding)
    log.info("Open %s in a browser. Ctrl-C stops the server.", server.url)
    # A warning about a prompt may quote it, and a progress bar belongs to no one here.
    warnings.simplefilter("ignore", XLMWarning)
    logging.getLogger("xlm").setLevel(logging.WARNING)
    with suppress(KeyboardInterrupt):
        server.run()
    return 0

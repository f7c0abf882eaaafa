"""The paddle-fused-vit command. Each subcommand's module is imported only when it runs."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..signals import stoppable
from .arguments import make_parser


@stoppable()
def main(argv: Sequence[str] | None = None, **extras: Any) -> int:
    arguments = make_parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle's C++ announces each executor
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", "No ccache found")
    warnings.formatwarning = lambda message, *_, **__: f"note: {message}\n"
    module, function = arguments.run
    try:
        return int(getattr(import_module(module, __name__), function)(arguments, **extras) or 0)
    except KeyboardInterrupt:
        print("Stopped. What was finished is kept.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError) as error:
        if arguments.traceback:
            raise
        print(f"error: {error or type(error).__name__}", file=sys.stderr)
        return 1

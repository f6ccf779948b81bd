"""Logs are JSON lines on standard error. Pass fields with `extra={"track": ...}`."""

import logging
import os
import sys

from pythonjsonlogger.msgspec import MsgspecFormatter


def start_logging(process: str, level: str) -> None:
    """Log records of at least `level` as JSON lines, each tagged with the name `process`.

    Call this before importing gRPC, whose core otherwise writes informational lines as plain text.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "error")
    handler = logging.StreamHandler()
    handler.formatter = MsgspecFormatter(
        "{levelname}{message}",
        style="{",
        rename_fields={"levelname": "level"},
        static_fields={"process": process},
        timestamp="time",
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.raiseExceptions = False  # a log on a full disk drops lines without a traceback
    logging.captureWarnings(True)
    sys.excepthook = lambda *exc_info: logging.critical("crashed", exc_info=exc_info)

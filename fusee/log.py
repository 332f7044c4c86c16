"""fusee's log goes to standard error, unless the program has set up logging itself."""

import logging
import sys


class FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"fusee: {self.format(record)}", file=sys.stderr, flush=True)


def set_up() -> None:
    logger = logging.getLogger("fusee")
    logger.addHandler(FallbackHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)

"""The progress bar of loading and converting."""

import logging
import sys
from typing import Any

from tqdm import tqdm


def progress_bar(action: str, parameters: int, *, update: bool = False) -> Any:
    """Returns a bar that counts as an info message. A program that sets no log level sees all but those of updates."""
    logger = logging.getLogger("jetstream_pt")
    level = logger.getEffectiveLevel() if update else logger.level
    # In a log every redraw is a line, so there it is rare, and quick loads show none.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(
        desc=action,
        total=parameters,
        unit=" parameters",
        unit_scale=True,
        mininterval=interval,
        delay=interval,
        disable=level > logging.INFO,
    )

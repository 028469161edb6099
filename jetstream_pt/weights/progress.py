"""The progress bar of loading and converting."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(action: str, parameters: int) -> Any:
    # In a log every redraw is a line, so there it is rare, and quick loads show none.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(
        desc=action, total=parameters, unit=" parameters", unit_scale=True, mininterval=interval, delay=interval
    )

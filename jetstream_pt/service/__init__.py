"""What every front end holds: prompts in and text out, over however many engines."""

from jetstream_pt.service.jobs import Job
from jetstream_pt.service.service import Service

__all__ = ["Job", "Service"]

"""Model architectures: one decoder, and the families that configure it."""

from jetstream_pt.models.config import ModelConfig
from jetstream_pt.models.protocol import Model

__all__ = ["Model", "ModelConfig"]

"""Text to token ids and back. Nothing here imports JAX."""

from jetstream_pt.text.loading import load_tokenizer
from jetstream_pt.text.stream import TextStream
from jetstream_pt.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer"]

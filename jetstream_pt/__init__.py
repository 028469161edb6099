"""A JAX serving engine for language models with pluggable samplers."""

__version__ = "1.0.0"

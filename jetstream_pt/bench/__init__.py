"""Measuring: a load generator for any server, and step timings of the engine itself."""

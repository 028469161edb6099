"""The HTTP front end: OpenAI's API, JetStream's routes and the playground."""

from jetstream_pt.serving.http.app import create_app

__all__ = ["create_app"]

"""`jpt serve`."""

from jetstream_pt.cli.flags import parse
from jetstream_pt.config import EngineConfig
from jetstream_pt.serving.settings import ServerConfig


def main(argv: list[str]) -> int:
    engine_config, server_config = parse(argv, EngineConfig, ServerConfig)
    from jetstream_pt.serving.server import serve

    return serve(engine_config, server_config)

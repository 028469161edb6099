"""Where samplers come from: the decorator, entry points, and the modules or files named by --sampler_plugin."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from jetstream_pt.errors import ConfigError
from jetstream_pt.sampling.protocol import Sampler
from jetstream_pt.sampling.spec import SamplerSpec, first_line, origin

ENTRY_POINT_GROUP = "jetstream_pt.samplers"

_SamplerClass = TypeVar("_SamplerClass", bound=type[Sampler])
_registered: dict[str, SamplerSpec] = {}
_loading = threading.RLock()


def register_sampler(name: str) -> Callable[[_SamplerClass], _SamplerClass]:
    """A class decorator: engines started afterwards in this process offer the sampler under `name`."""
    if isinstance(name, type):
        raise ConfigError(f'register_sampler needs a name: write @register_sampler("{name.__name__.lower()}")')

    def register(sampler: _SamplerClass) -> _SamplerClass:
        spec = SamplerSpec.of(name, sampler)
        holder = _registered.get(name, spec).cls
        # The same definition may run again, as a notebook's cell does.
        if (holder.__module__, holder.__qualname__) != (sampler.__module__, sampler.__qualname__):
            raise ConfigError(f"two samplers are named {name!r}: {origin(holder)} and {origin(sampler)}")
        _registered[name] = spec
        return sampler

    return register


def load_samplers(plugins: Iterable[str] = ()) -> dict[str, SamplerSpec]:
    """Every sampler on offer, sorted by name so that all hosts number them alike.

    A file is run afresh each time and its samplers go to this caller alone, so one can be edited and tried again.
    """
    with _loading:
        for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            with _blame(f"sampler entry point {entry.name} = {entry.value}"):
                loaded = entry.load()
                if isinstance(loaded, types.ModuleType):
                    _expect_samplers(loaded)
                elif all(spec.cls is not loaded for spec in _registered.values()):
                    register_sampler(entry.name)(loaded)
        files: set[str] = set()
        try:
            for plugin in plugins:
                with _blame(f"--sampler_plugin {plugin}"):
                    is_file = plugin.endswith(".py")
                    _expect_samplers(_run_file(plugin, files) if is_file else importlib.import_module(plugin))
            return dict(sorted(_registered.items()))
        finally:
            for name in [name for name, spec in _registered.items() if spec.cls.__module__ in files]:
                del _registered[name]


def _run_file(plugin: str, files: set[str]) -> types.ModuleType:
    path = Path(plugin).expanduser().resolve()
    if not path.is_file():
        raise ConfigError("no such file")
    name = f"_sampler_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    files.add(name)
    module = sys.modules[name] = types.ModuleType(name)  # Dataclasses look their module up by name.
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _expect_samplers(module: types.ModuleType) -> None:
    """A plugin that offers nothing is a mistake, such as a forgotten decorator."""
    held = [value.__name__ if isinstance(value, types.ModuleType) else id(value) for value in vars(module).values()]
    for spec in _registered.values():
        home = spec.cls.__module__
        if id(spec.cls) in held or home in held or f"{home}.".startswith(f"{module.__name__}."):
            return
    raise ConfigError("it registers no sampler; is @register_sampler missing?")


@contextlib.contextmanager
def _blame(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ran = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.name == "<module>"]
        raise ConfigError(f"{source}: {type(error).__name__}{''.join(ran[-1:])}: {first_line(error)}") from error

import pytest

from tests.cluster.processes import Process


@pytest.fixture
def spawn(tmp_path):
    """Starts `jpt COMMAND`, or a launcher script, and ends it with the test."""
    processes = []

    def spawn(command, model, devices=1, **flags):
        program = [command] if command.endswith(".py") else ["-m", "jetstream_pt.cli", command]
        processes.append(Process(tmp_path / f"{len(processes)}.log", program, model, devices, **flags))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()

import subprocess
import sys
from pathlib import Path

import pytest

from jetstream_pt.cli import reference, serve
from jetstream_pt.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


def test_the_flag_reference_matches_the_code():
    assert (ROOT / "docs/flags.md").read_text(encoding="utf-8") == reference.render(), "run `make docs`"


def test_help_of_every_command_needs_no_jax():
    code = f"""
import sys
from jetstream_pt.cli.main import main
assert all(main([command, "--help"]) == 0 for command in {list(COMMANDS)})
import jetstream_pt.bench.run
assert "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: jpt") == len(COMMANDS)


@pytest.mark.parametrize(
    ("launcher", "line"),
    [
        ("run_server.py", "no model given"),
        ("run_interactive.py", "no model given"),
        ("run_server_with_ray.py --model_id=x --tpu_chips=0", "--tpu_chips must be at least 1"),
        ("run_ray_serve_interleave.py", "no model given"),
        ("run_interactive_multiple_host.py --model_id=x --profiling_output=x", "--profiling_output traces this"),
        ("run_interactive_disaggregated.py --model_id=x --profiling_output=x", "--profiling_output traces this"),
        ("benchmarks/benchmark_serving.py", "unknown flag --size"),
    ],
)
def test_launchers_pass_on_flags_and_status(launcher, line):
    done = subprocess.run([sys.executable, *launcher.split(), "--size=7b"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert done.stderr.startswith(f"jpt: error: {line}") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("serv", "unknown command 'serv'; did you mean serve?"),
        ("--model_id=x", "no command given"),
        ("--batch_size=0 serve --model_id=x", "--batch_size must be at least 1, not 0"),
        ("--batch_size 0 serve --model_id x", "--batch_size must be at least 1, not 0"),
        ("benchmark-offline --model_id=/no/such/folder", "/no/such/folder"),
    ],
)
def test_bad_input_is_one_line(capsys, argv, message):
    assert main(argv.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (KeyboardInterrupt(), 130, "jpt: interrupted"),
        (OSError(28, "No space\nleft"), 1, "jpt: error: [Errno 28] No space left"),
        (OSError("tensor \x1b[2J ď"), 1, "jpt: error: tensor \\x1b[2J ď"),
        (OSError("a" * 10**6), 1, f"jpt: error: {'a' * 2000} ... {'a' * 2000}"),
        (MemoryError(), 1, "jpt: error: MemoryError"),
    ],
    ids=range(5),
)
def test_mishaps_are_one_line(monkeypatch, capsys, error, status, line):
    def fail(argv):
        raise error

    monkeypatch.setattr(serve, "main", fail)
    assert main(["serve"]) == status
    assert capsys.readouterr().err.strip() == line

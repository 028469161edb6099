"""The scripts behind the TPU figures say what they lack."""

import subprocess
import sys
from pathlib import Path

import pytest

from jetstream_pt.planning import compiler

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
@pytest.mark.skipif(compiler.has_compiler(), reason="libtpu is installed")
@pytest.mark.parametrize("script", ["tpu_compile_time.py", "tpu_attention.py", "tpu_cycles.py"])
def test_without_libtpu_a_script_ends_with_one_line(script):
    ended = subprocess.run([sys.executable, BENCHMARKS / script], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr.strip()) == (1, compiler.NO_COMPILER)

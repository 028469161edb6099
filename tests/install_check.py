"""Installs the project as a user would, outside the checkout, and has it answer a prompt on the tuned kernels.

    python tests/install_check.py [--python PYTHON] [wheel] [git]

`wheel` goes by way of the sdist. Both take what is committed, and the newest dependencies that PYTHON can have.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def check(source, python, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, **options):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done

    run(python, "-m", "venv", "venv")
    pip = folder / "venv/bin/pip"
    if source == "git":
        run(pip, "install", f"git+{ROOT.as_uri()}")
    else:
        run("git", "clone", ROOT, "clone")
        run(pip, "install", "build")
        run(folder / "venv/bin/python", "-m", "build", "--outdir=dist", "clone")
        run(pip, "install", *folder.glob("dist/*.whl"))

    versions = dict(line.lower().split("==") for line in run(pip, "list", "--format=freeze").stdout.split())
    assert not {"torch", "ray", "transformers"} & set(versions), versions
    flags = [f"--model_id={MODEL}", "--quantize_weights", "--temperature=0"]
    answer = run(folder / "venv/bin/jpt", "interactive", *flags, input="What is the capital of France?\n")
    assert "Paris" in answer.stdout and "with the cpu kernels" in answer.stderr, answer
    assert "WARNING" not in answer.stderr and "Warning" not in answer.stderr, answer.stderr
    print(f"{source} on {run(python, '--version').stdout.strip()} with jax {versions['jax']}: ok", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("sources", nargs="*", metavar="wheel|git")
    options = parser.parse_args()
    if set(options.sources) - {"wheel", "git"}:
        parser.error("the sources are wheel and git")
    for source in options.sources or ["wheel", "git"]:
        with tempfile.TemporaryDirectory() as folder:
            check(source, options.python, Path(folder))

"""Compiles a large grammar in a process of its own first.

llguidance follows references by recursion, and some of its passes take quadratic time. In the server a stack overflow
would end every request, and a slow compile could not be stopped. This file is also that process's whole program.
"""

import resource
import signal
import subprocess
import sys
import threading
from typing import Any

import llguidance

MAX_COMPILE_SECONDS = 2  # Of CPU time, so that a busy machine refuses nothing more than an idle one.
_STACK_BYTES = 4 << 20  # Half of what the server's threads have.
_ALWAYS_SAFE_CHARS = 2048  # Too short to be deep or slow, which spares most requests the start of a process.
_UNREADABLE = 3  # An exit status.


def tried_grammar(form: llguidance.GrammarFormat, text: str) -> str:
    """`text` in llguidance's own form; ValueError if translating or compiling it takes too much time or stack."""
    if len(text) <= _ALWAYS_SAFE_CHARS:
        return llguidance.grammar_from(form, text)
    command = [sys.executable, "-P", __file__, form]
    trial = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if trial.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it takes more than {MAX_COMPILE_SECONDS} seconds to compile")
    if trial.returncode < 0:
        raise ValueError("its rules or references nest too deeply")
    if trial.returncode == _UNREADABLE:
        raise ValueError(trial.stdout.decode())
    if trial.returncode:
        raise RuntimeError(f"a grammar could not be tried: {trial.stderr.decode(errors='replace')[-500:]}")
    return trial.stdout.decode()


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_COMPILE_SECONDS, MAX_COMPILE_SECONDS))
    threading.stack_size(_STACK_BYTES)
    form: Any = sys.argv[1]
    try:
        grammar = llguidance.grammar_from(form, sys.stdin.buffer.read().decode())
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(_UNREADABLE)
    sys.stdout.buffer.write(grammar.encode())
    threading.Thread(target=_compile, args=(grammar,)).start()


def _compile(grammar: str) -> None:
    bytewise = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if bytewise.is_error():  # It may only have stopped early, at a special token of the real vocabulary.
        llguidance.LLMatcher.validate_grammar(grammar)
    bytewise.compute_bitmask()


if __name__ == "__main__":
    _main()

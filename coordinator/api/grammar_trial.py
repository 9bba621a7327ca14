"""Tries a grammar in a process of its own: this file, run as a script.

llguidance recurses along references with no limit, so a long chain of them overflows its stack and kills
the process. Nor can it be interrupted.
"""

import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher

HARMLESS_BYTES = 2048
"""A grammar of this size cannot recurse far enough to need a trial."""
MAX_COMPILE_S = 5
"""Of processor time, so that a busy machine gives the same verdict."""

_STACK_BYTES = 3 * 2**19
"""Less than any thread has that will compile the grammar afterwards."""


def danger_in(grammar: bytes) -> str:
    """Why the grammar must not be compiled in a server's process, or "" if it may be."""
    if len(grammar) <= HARMLESS_BYTES:
        return ""
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar, capture_output=True, check=False)
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS):
        return "its definitions or rules refer to one another in too long a chain"
    if trial.returncode == -signal.SIGPROF:
        return f"it takes more than {MAX_COMPILE_S} seconds to compile"
    if trial.returncode:
        raise RuntimeError(f"A grammar's trial ended with {trial.returncode}: {trial.stderr[-500:]!r}")
    return ""


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()


if __name__ == "__main__":
    _main()

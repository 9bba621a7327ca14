#!/usr/bin/env python3
"""Kill, freeze and drain the nodes of a real cluster under load, and check every answer bit for bit.

The cluster is the script's own, on loopback. Each request is first answered alone by one undisturbed mixed
node with no prefix cache. The default model is a tiny random Llama that the script writes.

Exits with 1 if a request was lost or changed, a block leaked or a node ended wrongly, with 2 if it cannot
run, and with 130 if interrupted. The processes' logs are kept unless the run passed.
"""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for tests.support

from chaos_parts.run import run
from chaos_parts.workload import LONGEST_PROMPT

from splitserve import SetupError
from tests.support.engine.tiny_models import write_tiny_llama

BLOCK_SIZE = 16
SIZES = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 6}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def number(flag: str, default: int, meaning: str, least: int = 0) -> None:
        def count(text: str) -> int:
            if int(text) < least:
                raise argparse.ArgumentTypeError(f"must be at least {least}")
            return int(text)

        parser.add_argument(flag, type=count, default=default, metavar="N", help=f"{meaning} ({default})")

    parser.add_argument("--model", help="a model id or folder (a tiny random one)")
    parser.add_argument("--transport", default="auto", choices=("auto", "shm", "ucx", "zmq"))
    number("--requests", 1000, "requests, in one wave for each fault", least=1)
    number("--faults", 50, "kills, freezes and drains")
    number("--prefill-nodes", 2, "nodes that read prompts")
    number("--decode-nodes", 2, "nodes that write tokens")
    number("--mixed-nodes", 0, "nodes that do both")
    number("--blocks", 128, f"KV blocks of {BLOCK_SIZE} tokens on each node; few make it preempt")
    number("--max-tokens", 128, "the longest output", least=1)
    number("--node-timeout-s", 4, "freezes last a quarter of this, or one and a half times it", least=1)
    number("--seed", 0, "fixes the requests and the faults' order, though not their timing")
    arguments = parser.parse_args()
    if arguments.prefill_nodes + arguments.decode_nodes + arguments.mixed_nodes < 2:
        parser.error("it takes two nodes for one to survive a fault")
    if arguments.blocks < (fewest := (LONGEST_PROMPT + arguments.max_tokens) // BLOCK_SIZE + 1):
        parser.error(f"the longest request needs --blocks {fewest}")
    if arguments.faults > arguments.requests:
        parser.error("each fault needs a request to hit: lower --faults")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    folder = Path(tempfile.mkdtemp(prefix="splitserve-chaos-"))
    arguments.model = arguments.model or str(
        write_tiny_llama(folder / "model", **SIZES, max_position_embeddings=8192)
    )
    try:
        report = asyncio.run(run(arguments, folder))
    except SetupError as error:
        print(f"Error: {error} The logs are in {folder}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Interrupted. The logs are in {folder}.", file=sys.stderr)
        return 130
    print(report)
    if not report.passed:
        print(f"The logs are in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs examples/prefill_decode.py with prefill under one leaf and decode under the other."""

import argparse
import subprocess
import sys

import prefill_decode

from benchmarks.fabric import hosts
from benchmarks.fabric.network import SPINES, build_fabric
from benchmarks.fabric.suite import add_model_options
from benchmarks.runner.process import BenchError, Launch


def run(backend: str, model: str, prompt_tokens: int) -> int:
    # The hosts cannot download it.
    prefill_decode.load_with_prompt(model, prompt_tokens, 0)
    with build_fabric(["a1", "b1"]) as fabric:
        command = [
            sys.executable,
            prefill_decode.__file__,
            f"--backend={backend}",
            f"--model={model}",
            f"--prompt-tokens={prompt_tokens}",
            "--prefill-under=ip netns exec a1",
        ]
        environment = Launch(hosts.ENVIRONMENT).full_environment()
        status = subprocess.run(fabric.on("b1", *command), env=environment).returncode
        queues = fabric.queues()
    carried = ", ".join(f"{queues[spine, 'lb'].bytes / 2**20:.1f}" for spine in SPINES)
    print(f"spines:   carried {carried} MiB")
    return status


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="SPRAY")
    add_model_options(parser)
    options = parser.parse_args()
    try:
        return run(options.backend, options.model, options.prompt_tokens)
    except BenchError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())

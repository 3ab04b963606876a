"""Runs examples/prefill_decode.py with prefill under one leaf and decode under the other."""

import subprocess
import sys

import prefill_decode

from fabric.network import SPINES, build_fabric
from fabric.remote import host_environment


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
        status = subprocess.run(fabric.on("b1", *command), env=host_environment()).returncode
        queues = fabric.queues()
    carried = ", ".join(f"{queues[spine, 'lb'].bytes / 2**20:.1f}" for spine in SPINES)
    print(f"spines:   carried {carried} MiB")
    return status

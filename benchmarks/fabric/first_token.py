"""Times a real model's first decoded token, with prefill under one leaf and decode under the other.

The time runs from handing over the prompt until the decoder has made a token from the moved cache.
"""

import subprocess
import time
from contextlib import ExitStack

import prefill_decode

from benchmarks.fabric.engines import ENGINES
from benchmarks.fabric.hosts import start_host
from benchmarks.fabric.model_host import ModelHost
from benchmarks.fabric.network import build_fabric
from benchmarks.runner.process import BenchError, Figures
from benchmarks.runner.results import Samples
from benchmarks.runner.suite import MIB, Options
from benchmarks.runner.worker import Worker

HOSTS = ["a1", "b1"]
CHECKED_TOKENS = 6


def _packages_of(python: str) -> str:
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    try:
        return subprocess.check_output(ask, text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"cannot run {python}: {error}") from None


def _serve_prompt(
    prefill: Worker, decode: Worker, prompt: list[int], expected: list[int]
) -> Figures:
    decode.call("clear")
    start = time.monotonic()
    token = prefill.call("prefill", prompt)
    transfer = decode.call("pull", prefill.name)
    decode.call("decode", token, 2)
    total = time.monotonic() - start
    if decode.call("checksum") != prefill.call("checksum"):
        raise BenchError("the decoder's cache differs from the one that was prefilled")
    if decode.call("decode", token, len(expected)) != expected:
        raise BenchError("the tokens differ from those that one process generates alone")
    return {"total ms": 1e3 * total, "transfer ms": 1e3 * transfer}


def measure(options: Options, samples: Samples) -> None:
    # This also downloads the model, which the hosts could not.
    tokens = max(options.prompt_tokens // options.shrink, 1)
    model, _, prompt = prefill_decode.load_with_prompt(options.model, tokens, CHECKED_TOKENS)
    tensors, _ = prefill_decode.run_prompt(model, prompt)
    expected = prefill_decode.generate_alone(model, prompt, CHECKED_TOKENS)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    cache_mib = sum(tensor.nbytes for tensor in tensors) / MIB
    case = f"{options.model}, {len(prompt)} tokens, {cache_mib:.1f} MiB"

    with ExitStack() as stack:
        pairs = {}
        for name, engine in options.chosen(ENGINES, "nixl", "ucx", "swift").items():
            # These hosts need our torch, so they import NIXL from its own environment.
            packages = [_packages_of(options.nixl)] if engine.library == "nixl" else []
            fabric = stack.enter_context(build_fabric(HOSTS))
            arguments = engine, options.model, shapes, packages
            pairs[name] = [
                stack.enter_context(start_host(fabric, host, ModelHost, *arguments))
                for host in HOSTS
            ]
        for prefill, decode in pairs.values():
            decode.call("add_peer", prefill.call("info"))

        def take_turn(name: str, _: str) -> Figures:
            prefill, decode = pairs[name]
            return _serve_prompt(prefill, decode, prompt, expected)

        samples.take_turns(pairs, [case], take_turn, options.rounds, warm_up=True)

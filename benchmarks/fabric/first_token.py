"""Times a real model's first decoded token, with prefill under one leaf and decode under the other.

The time runs from handing over the prompt until the decoder has made a token from the moved cache.
"""

import subprocess
import sys
import time
from contextlib import ExitStack

import prefill_decode

from fabric.contenders import CONTENDERS
from fabric.network import FabricError, build_fabric
from fabric.remote import Remote, start_remote
from fabric.results import FirstToken

HOSTS = ["a1", "b1"]
CHECKED_TOKENS = 6


def _packages_of(python: str) -> str:
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    return subprocess.check_output(ask, text=True).strip()


def _serve_prompt(
    prefill: Remote, decode: Remote, prompt: list[int], expected: list[int]
) -> tuple[float, float]:
    """Returns the seconds to the first token, and those of the transfer alone."""
    decode.call("clear")
    start = time.monotonic()
    token = prefill.call("prefill", prompt)
    transfer = decode.call("pull", prefill.host)
    decode.call("decode", token, 2)
    total = time.monotonic() - start
    if decode.call("checksum") != prefill.call("checksum"):
        raise FabricError("the decoder's cache differs from the one that was prefilled")
    if decode.call("decode", token, len(expected)) != expected:
        raise FabricError("the tokens differ from those that one process generates alone")
    return total, transfer


def measure(
    names: list[str], nixl_python: str, model_name: str, prompt_tokens: int, rounds: int
) -> FirstToken:
    # This also downloads the model, which the hosts could not.
    model, _, prompt = prefill_decode.load_with_prompt(model_name, prompt_tokens, CHECKED_TOKENS)
    tensors, _ = prefill_decode.run_prompt(model, prompt)
    expected = prefill_decode.generate_alone(model, prompt, CHECKED_TOKENS)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    cache_bytes = sum(tensor.nbytes for tensor in tensors)
    run = FirstToken(model_name, len(prompt), cache_bytes, {}, {})

    with ExitStack() as stack:
        pairs = {}
        for name in names:
            contender = CONTENDERS[name]
            # These hosts need our torch, so they borrow NIXL from its own environment.
            borrowed = [_packages_of(nixl_python)] if contender.is_nixl else []
            fabric = stack.enter_context(build_fabric(HOSTS))
            pairs[name] = [
                stack.enter_context(
                    start_remote(
                        fabric,
                        host,
                        sys.executable,
                        "fabric.model_host:ModelHost",
                        *(host, contender, model_name, shapes, borrowed),
                    )
                )
                for host in HOSTS
            ]
        for prefill, decode in pairs.values():
            prefill.answer()
            decode.answer()
            decode.call("meet", prefill.call("card"))
        for prefill, decode in pairs.values():
            _serve_prompt(prefill, decode, prompt, expected)
        for _ in range(rounds):
            for name, (prefill, decode) in pairs.items():
                total, transfer = _serve_prompt(prefill, decode, prompt, expected)
                run.total.setdefault(name, []).append(total)
                run.transfer.setdefault(name, []).append(transfer)
    return run

"""Prefills a prompt in one process and decodes in another, with a real Hugging Face model.

The decoder never sees the prompt. It gets the KV cache through kvferry, and the first new token.
The demo fails unless the tokens equal those that one process generates alone.
"""

import argparse
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, GenerationConfig
from transformers.utils import logging

import kvferry

PORTS = ["Bergen", "Naples", "Dover", "Tallinn", "Piraeus", "Calais", "Malmo"]
CARGOES = ["timber", "lemons", "wool", "salt", "copper"]


@dataclass
class Handover:
    """All that the decoder is told."""

    metadata: bytes
    blocks: kvferry.Blocks
    shapes: list[tuple[int, ...]]
    first_token: int


def load_model(name: str) -> Any:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def make_prompt(tokenizer: Any, length: int) -> list[int]:
    log = " ".join(
        f"On day {day} the ferry sailed to {PORTS[day % len(PORTS)]} "
        f"with {day * 7 % 90 + 10} tons of {CARGOES[day % len(CARGOES)]}."
        for day in range(1, length // 10 + 2)
    )
    return list(tokenizer(log).input_ids[:length])


def load_with_prompt(name: str, prompt_tokens: int, new_tokens: int) -> tuple[Any, Any, list[int]]:
    """Returns the model, its tokenizer, and a prompt that leaves room for the new tokens."""
    try:
        model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name} as a causal language model: {error}")
    context = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if prompt_tokens + new_tokens > context:
        sys.exit(f"{name} takes {context} tokens at most; lower --prompt-tokens")
    return model, tokenizer, make_prompt(tokenizer, prompt_tokens)


def run_prompt(model: Any, prompt: list[int]) -> tuple[list[Any], int]:
    """Returns each layer's keys and values, and the first new token."""
    output = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
    tensors = [
        tensor.contiguous()
        for layer in output.cache.layers
        for tensor in (layer.keys, layer.values)
    ]
    return tensors, int(output.logits[0, -1].argmax())


def prefill(pipe: Connection) -> None:
    model_name, prompt, backends = pipe.recv()
    tensors, first_token = run_prompt(load_model(model_name), prompt)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    with kvferry.Agent("prefill", backends=backends) as agent, agent.register(*tensors):
        pipe.send(Handover(agent.metadata(), kvferry.Blocks.of(*tensors), shapes, first_token))
        # The agent serves the read by itself. Stay until the other end of the pipe closes.
        pipe.poll(None)


def start_prefill(launcher: list[str]) -> tuple[subprocess.Popen[bytes], Connection]:
    pipe, theirs = multiprocessing.Pipe()
    command = [*launcher, sys.executable, __file__, f"--prefill-pipe={theirs.fileno()}"]
    with theirs:
        try:
            return subprocess.Popen(command, pass_fds=[theirs.fileno()]), pipe
        except OSError as error:
            sys.exit(f"cannot start the prefill process: {error}")


def pull_cache(handover: Handover, backends: list[str] | None) -> list[Any]:
    tensors = [torch.zeros(shape, dtype=torch.float32) for shape in handover.shapes]
    with kvferry.Agent("decode", backends=backends) as agent, agent.register(*tensors):
        peer = agent.add_peer(handover.metadata)
        start = time.perf_counter()
        with agent.read(kvferry.Blocks.of(*tensors), peer, handover.blocks) as request:
            request.wait()
            seconds, report = time.perf_counter() - start, request.report()
    print(
        f"moved:    {report.nbytes / 2**20:.1f} MiB in {len(tensors)} tensors by {report.route} "
        f"({report.backend}) in {seconds * 1e3:.1f} ms, connecting included"
    )
    return tensors


def decode(model: Any, tensors: list[Any], first_token: int, count: int) -> list[int]:
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    tokens = [first_token]
    while len(tokens) < count:
        logits = model(torch.tensor([tokens[-1:]]), cache=cache, use_cache=True).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def generate_alone(model: Any, prompt: list[int], count: int) -> list[int]:
    # Plain greedy decoding that never stops early, whatever the model's own settings are.
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=count)
    ids = torch.tensor([prompt])
    return list(model.generate(ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt-tokens", type=int, default=900)
    parser.add_argument("--new-tokens", type=int, default=40)
    usable = [backend.name for backend in kvferry.backends() if backend.unavailable is None]
    parser.add_argument("--backend", choices=usable, help="by default the library chooses")
    parser.add_argument(
        "--prefill-under",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="starts the prefill process with this prefix, such as 'ip netns exec NAME'",
    )
    parser.add_argument("--prefill-pipe", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prompt_tokens < 1 or args.new_tokens < 2:
        parser.error("--prompt-tokens must be at least 1, and --new-tokens at least 2")
    return args


def main() -> None:
    args = parse_arguments()
    if args.prefill_pipe is not None:
        prefill(Connection(args.prefill_pipe))
        return
    model, tokenizer, prompt = load_with_prompt(args.model, args.prompt_tokens, args.new_tokens)
    print(f"prompt:   {len(prompt)} tokens for {args.model}, ending in", end=" ")
    print(repr(tokenizer.decode(prompt[-12:])))

    backends = [args.backend] if args.backend else None
    process, pipe = start_prefill(args.prefill_under)
    with process, pipe:
        try:
            pipe.send((args.model, prompt, backends))
            handover = pipe.recv()
        except (EOFError, ConnectionError):
            sys.exit(f"the prefill process ended with status {process.wait()}")
        tensors = pull_cache(handover, backends)

    tokens = decode(model, tensors, handover.first_token, args.new_tokens)
    print(f"decoded:  {tokenizer.decode(tokens)!r}")
    expected = generate_alone(model, prompt, args.new_tokens)
    if tokens != expected:
        sys.exit(f"FAILED: one process alone generates {tokenizer.decode(expected)!r}")
    blank = [torch.zeros_like(tensor) for tensor in tensors]
    if decode(model, blank, handover.first_token, args.new_tokens) == expected:
        sys.exit("FAILED: a blank cache gives the same tokens, so they prove nothing")
    print(f"check:    all {len(tokens)} tokens equal a single process's; a blank cache's do not")


if __name__ == "__main__":
    # Both ends are on this machine. Leave these out to reach other hosts.
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("KVFERRY_TCP_INTERFACES", "lo")
    os.environ.setdefault("KVFERRY_SPRAY_INTERFACES", "lo")
    main()

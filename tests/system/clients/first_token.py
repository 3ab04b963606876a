"""Compares vLLM's time to first token, across a prefill and a decode server, on both libraries."""

import argparse
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from vllm_servers import MAX_TOKENS, serving

ROLES = ["kv_producer", "kv_consumer"]
COLUMNS = ["MiB", "First token, ms", "After prefill, ms", "Transfer, ms"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with the model")
    parser.add_argument("--kvferry", required=True, help="a Python with vLLM and kvferry")
    parser.add_argument("--nixl", required=True, help="a Python with vLLM and NIXL")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024], help="prompt lengths")
    parser.add_argument("--rounds", type=int, default=15, help="requests for each median")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all(0 < tokens < MAX_TOKENS for tokens in arguments.tokens):
        parser.error(f"--tokens must be from 1 to {MAX_TOKENS - 1}")
    return arguments


def freeze(servers):
    for server in servers:
        server.signal(signal.SIGSTOP)


@contextmanager
def thawed(servers):
    """Only one pair runs at a time, so that one library's idle threads never slow the other."""
    for server in servers:
        server.signal(signal.SIGCONT)
    yield
    freeze(servers)


def measure(prefill, decode, prompt):
    def counters():
        return map(decode.metric, ("nixl_bytes_transferred_sum", "nixl_xfer_time_seconds_sum"))

    bytes_before, seconds_before = counters()
    start = time.perf_counter()
    transfer = prefill.prefill(prompt)
    prefilled = time.perf_counter()
    completion = decode.generate(prompt, 2, transfer)
    bytes_after, seconds_after = counters()
    if bytes_after == bytes_before:
        raise SystemExit("the decoder fetched no cache")
    return completion.text, [
        (bytes_after - bytes_before) / 2**20,
        (completion.first_token_at - start) * 1e3,
        (completion.first_token_at - prefilled) * 1e3,
        (seconds_after - seconds_before) * 1e3,
    ]


def compare(pairs, tokens, rounds):
    samples = defaultdict(list)
    # The first round connects and warms up, and does not count.
    for turn in range(rounds + 1):
        prompt = random.Random(turn).choices(range(1000, 20000), k=tokens)
        texts = set()
        for library in sorted(pairs, reverse=turn % 2 == 1):
            with thawed(pairs[library]):
                text, figures = measure(*pairs[library], prompt)
            texts.add(text)
            if turn > 0:
                samples[library].append(figures)
        if len(texts) > 1:
            raise SystemExit(f"the libraries gave different text: {texts}")
    for library in pairs:
        columns = zip(*samples[library], strict=True)
        print_row(tokens, library, *(f"{statistics.median(column):.1f}" for column in columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    arguments = parse_arguments()
    logs = tempfile.mkdtemp(prefix="first-token-")
    print(f"Medians of {arguments.rounds}. The servers' logs are in {logs}.\n", flush=True)
    with ExitStack() as stack:
        pairs = {}
        for library, port in ("kvferry", 8100), ("nixl", 8200):
            python = getattr(arguments, library)
            pairs[library] = stack.enter_context(
                serving(python, arguments.model, "bfloat16", port, ROLES, logs)
            )
            if any(server.library() != library for server in pairs[library]):
                raise SystemExit(f"{python} did not load {library}")
            freeze(pairs[library])
        print_row("Prompt tokens", "Library", *COLUMNS)
        print("|---" * (len(COLUMNS) + 2) + "|")
        for tokens in arguments.tokens:
            compare(pairs, tokens, arguments.rounds)


if __name__ == "__main__":
    main()

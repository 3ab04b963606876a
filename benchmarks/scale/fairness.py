"""Small requests beside a bulk transfer to the same peer."""

import time
from statistics import median

import numpy as np

import kvferry
from benchmarks.scale.hosts import finish, open_agent, source_for, touched_words

BLOCK_BYTES = 32 << 10
SMALL_BYTES = 4 << 10
SAMPLES = 500


def small_beside_bulk(route: str, operation: str, bulk_bytes: int) -> tuple[float, float]:
    """Returns the seconds of the small requests' 99th percentile, and of the bulk's median."""
    words = (bulk_bytes + SMALL_BYTES) // 8
    with open_agent("both", route) as agent, source_for(agent, route, words) as source:
        large, small = touched_words(bulk_bytes // 8), touched_words(SMALL_BYTES // 8)
        agent.register(large, small)
        start = getattr(agent, operation)
        offsets = np.random.default_rng(1).permutation(bulk_bytes // BLOCK_BYTES) * BLOCK_BYTES
        ours = kvferry.Blocks.of(large, block_bytes=BLOCK_BYTES)
        bulk = start(ours, source.peer, source.blocks(offsets.astype(np.uint64), BLOCK_BYTES))
        # A block of its own, since requests to one place in a file keep their order.
        probe = start(small, source.peer, source.blocks([bulk_bytes], SMALL_BYTES))
        finish(bulk, route)
        finish(probe, route)
        bulks: list[float] = []
        smalls: list[float] = []
        while len(smalls) < SAMPLES or len(bulks) < 3:
            bulk.repost()
            while not bulk.done():
                began = time.perf_counter()
                probe.repost()
                probe.wait()
                smalls.append(time.perf_counter() - began)
                time.sleep(0.001)
            bulks.append(bulk.report().transfer_ns / 1e9)
    return float(np.percentile(smalls, 99)), median(bulks)

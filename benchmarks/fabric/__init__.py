"""Transfers and a model's first token across a leaf-spine network of namespaces."""

import sys

from benchmarks.runner.process import ROOT

# The first-token part and the demo import examples/prefill_decode.py.
sys.path.append(str(ROOT / "examples"))

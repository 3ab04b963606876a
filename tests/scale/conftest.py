import sys
from pathlib import Path

# These tests run the benchmark's workloads.
sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

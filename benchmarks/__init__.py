"""kvferry's benchmarks: one runner, and a folder for each suite. See docs/performance.md."""

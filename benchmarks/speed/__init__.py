"""kvferry beside NIXL, Mooncake and the machine's limits; see docs/performance.md."""

"""kvferry beside NIXL, Mooncake and the machine's limits, on one host and over TCP."""

"""SPRAY over UDP beside the TCP backend, on loopback, where the CPU is the limit."""

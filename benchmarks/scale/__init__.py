"""How time grows with size, and a small request's latency beside a bulk one."""

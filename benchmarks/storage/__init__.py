"""The POSIX backend beside NIXL's, on one file."""

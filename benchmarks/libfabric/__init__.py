"""The LIBFABRIC backend beside bare loops of libfabric, on its tcp provider over loopback."""

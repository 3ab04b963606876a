"""The part of conda-install.sh that calls rattler. CONDA_FORGE_URL names a mirror."""

import asyncio
import os
import sys

import rattler


async def install(prefix: str, packages: list[str]) -> None:
    channel = os.environ.get("CONDA_FORGE_URL") or "conda-forge"
    records = await rattler.solve(
        [channel], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(os.path.abspath(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's errors share no other base class.
        sys.exit(
            f"cannot install {' '.join(sys.argv[2:])} from conda-forge: {error}\n"
            "To use a mirror, set CONDA_FORGE_URL."
        )
    # Its threads can call into Python while that shuts down, which aborts.
    os._exit(0)

import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def spy(tmp_path_factory):
    here = Path(__file__).parent
    library = tmp_path_factory.mktemp("spy") / "spy.so"
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{here.parents[2] / 'include'}"]
    subprocess.run(["cc", *flags, here / "spy.c", "-o", library, "-ldl"], check=True)
    return str(library)

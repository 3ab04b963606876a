"""`kvferry info`."""

import re

import pytest
from installed_command import output_of


@pytest.mark.parametrize("backend", ["UCX", "TCP"])
def test_info_describes_a_backend(backend):
    heading, *sections = output_of("info").split("\n\n")
    assert heading == output_of("--version").strip()
    (section,) = (text for text in sections if text.startswith(f"{backend}: "))
    assert re.search(r"^  Version: \d+\.\d+", section, re.MULTILINE)
    assert "  Memory types: DRAM VRAM\n" in section
    assert re.search(r'^    \w+ \(.+; default ".*"\)\n {8}\w+', section, re.MULTILINE)
    assert re.search(r"\blo\b", section.partition("  Devices:\n")[2])

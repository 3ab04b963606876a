"""The formats, and what a terminal gets."""

import csv
import io
import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from installed_command import COMMAND, TIMEOUT_S, environment, output_of, records_of, run

TWO_ROWS = "bench --backend=TCP --num_iter=16 --warmup_iter=0 --max_block_size=8192"


def test_csv_and_json_have_the_same_fields():
    lines = list(csv.DictReader(io.StringIO(output_of(f"{TWO_ROWS} --format=csv"))))
    records = records_of(TWO_ROWS)
    assert [list(line) for line in lines] == [list(record) for record in records]
    assert [(line["block_size"], line["aggregate_gb_per_s"]) for line in lines] == [
        ("4096", ""),
        ("8192", ""),
    ]
    for row in lines + records:
        assert (row["route"], row["limit_kind"]) == ("shared_memory", "copy")
        assert float(row["cpu_s_per_gb"]) > 0
        product = float(row["gb_per_s"]) * float(row["avg_latency_us"])
        assert product == pytest.approx(int(row["block_size"]) / 1000)


def test_storage_has_a_blank_limit(tmp_path):
    output = output_of(f"{TWO_ROWS} --backend=POSIX --filepath={tmp_path} --format=wide")
    assert output.split()[-3:] == ["-", "-", "storage"]


@pytest.mark.parametrize(
    ("name", "in_csv", "in_json"),
    [
        ("=1+1", "'=1+1", "=1+1"),
        (" @x", "' @x", " @x"),
        ('a,"b"\n\\ä', 'a,"b"\n\\ä', 'a,"b"\n\\ä'),
        ("\udcff", "\udcff", "?"),
    ],
)
def test_a_users_text_stays_text(tmp_path, name, in_csv, in_json):
    def output(form):
        flags = ["--backend=POSIX", f"--benchmark_group={name}", f"--format={form}"]
        command = [COMMAND, *TWO_ROWS.split(), *flags]
        return os.fsdecode(subprocess.check_output(command, cwd=tmp_path, timeout=TIMEOUT_S))

    assert next(csv.DictReader(io.StringIO(output("csv"))))["benchmark_group"] == in_csv
    assert json.loads(output("json"))[0]["benchmark_group"] == in_json


def test_a_terminal_gets_the_limit_and_a_bar_that_is_wiped():
    ours, theirs = pty.openpty()
    command = [COMMAND, *TWO_ROWS.split()]
    subprocess.run(
        command, env=environment(), stdout=theirs, stderr=theirs, timeout=TIMEOUT_S, check=True
    )
    os.close(theirs)
    screen = ""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk.decode()
    os.close(ours)
    assert "Limit (GB/Sec)" in screen
    assert re.search(r"row 2/2 \[[# ]+\] +\d+%\r +\r8192 ", screen)


def test_a_pipe_gets_no_bar():
    assert run(TWO_ROWS).stderr == ""

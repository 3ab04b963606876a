"""The check of linked symbols, on small trees that are really compiled."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "scripts" / "check_cycles.py"


def function(name, *callees):
    declarations = "".join(f"void {callee}(void);\n" for callee in callees)
    return f"{declarations}void {name}(void) {{ {''.join(f'{c}();' for c in callees)} }}\n"


def run_check(root):
    command = [sys.executable, SCRIPT, root / "build", root]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stderr.splitlines()


def check(root, files):
    """Builds each plugin.c as a target of its own, and the rest as the library."""
    entries = []
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        if name.endswith(".c"):
            target = Path(name).parent.name if "plugin" in name else "library"
            output = f"src/{target}.p/{name.replace('/', '_')}.o"
            (root / "build" / output).parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["cc", "-c", root / name, "-o", root / "build" / output], check=True)
            entries.append(
                {"directory": str(root / "build"), "file": f"../{name}", "output": output}
            )
    (root / "build/compile_commands.json").write_text(json.dumps(entries))
    return run_check(root)


def ring(count):
    return {f"src/conn/f{i}.c": function(f"f{i}", f"f{(i + 1) % count}") for i in range(count)}


def test_a_cycle_may_have_four_files(tmp_path):
    assert check(tmp_path, ring(4) | {"src/conn/user.c": function("user", "f0")}) == (0, [])


def test_a_cycle_of_five_files_is_named(tmp_path):
    status, lines = check(tmp_path, ring(5))
    assert status == 1
    assert lines[0] == "a cycle of 5 files in src/conn: f0.c, f1.c, f2.c, f3.c, f4.c"
    assert lines[-1] == "    src/conn/f4.c -> src/conn/f0.c: f0"


def test_a_folder_and_its_subfolder_may_not_call_each_other(tmp_path):
    files = {
        "src/conn/a.c": function("a", "b"),
        "src/conn/notify/b.c": function("b", "c"),
        "src/conn/c.c": function("c"),
    }
    assert check(tmp_path, files) == (
        1,
        [
            "a cycle of folders: src/conn, src/conn/notify",
            "    src/conn/a.c -> src/conn/notify/b.c: b",
            "    src/conn/notify/b.c -> src/conn/c.c: c",
        ],
    )


def test_a_call_to_a_higher_layer_is_named(tmp_path):
    files = {"src/sys/low.c": function("low", "high"), "src/core/high.c": function("high")}
    status, lines = check(tmp_path, files)
    assert (status, lines[1:]) == (1, ["    src/sys/low.c -> src/core/high.c: high"])


def test_a_backend_calls_the_core_only_through_public_headers(tmp_path):
    files = {
        "include/kvferry/backend.h": "void kvf_public(void);\n",
        "src/core/api.c": function("kvf_public") + function("kvf_private"),
        "src/backends/x/plugin.c": function("x", "kvf_public", "kvf_private"),
    }
    status, lines = check(tmp_path, files)
    assert (status, lines[1:]) == (
        1,
        ["    src/backends/x/plugin.c -> src/core/api.c: kvf_private"],
    )


def test_a_table_of_function_pointers_closes_no_cycle(tmp_path):
    files = {
        "include/kvferry/backend.h": "void kvf_public(void);\n",
        "src/backends/builtin.h": "extern void (*const tcp_ops)(void);\n",
        "src/core/api.c": "extern void (*tcp_ops)(void); void kvf_public(void) { tcp_ops(); }",
        "src/backends/tcp/tcp.c": function("tcp", "kvf_public")
        + "void (*const tcp_ops)(void) = tcp;",
    }
    assert check(tmp_path, files) == (0, [])


def test_a_missing_object_is_an_error(tmp_path):
    assert check(tmp_path, ring(2))[0] == 0
    next(tmp_path.rglob("*.o")).unlink()
    status, lines = run_check(tmp_path)
    assert (status, lines[-1]) == (1, "cannot read the objects; build them first")

"""Runs `kvferry doctor` on hosts that are namespaces, and takes its report apart."""

import re
import subprocess

import pytest
from installed_command import COMMAND
from network_hosts import ENVIRONMENT, TIMEOUT_S, Network, why_unavailable

MEASURED = r"[\d.]+ us, READ \d+ MB/s, WRITE \d+ MB/s"


def make_network():
    if why := why_unavailable():
        pytest.skip(f"cannot make network namespaces: {why}")
    return Network()


class Report:
    def __init__(self, text, status):
        self.text, self.status = text, status
        findings = re.findall(r"^  (ok|note|WARN|FAIL) +(.*(?:\n {8}-> .*)*)", text, re.MULTILINE)
        self.findings = findings
        failures, warnings = len(self.all("FAIL")), len(self.all("WARN"))
        assert re.search(rf"\n\n{failures} failures?, {warnings} warnings?\n\Z", text), text

    def all(self, verdict):
        """Each finding with that verdict, and its advice."""
        return [finding for given, finding in self.findings if given == verdict]

    def has(self, verdict, pattern):
        return any(re.search(pattern, finding, re.DOTALL) for finding in self.all(verdict))

    def expect(self, verdict, *patterns):
        for pattern in patterns:
            assert self.has(verdict, pattern), f"no {verdict} with {pattern!r} in\n{self.text}"

    def expect_only(self, verdict, *patterns):
        self.expect(verdict, *patterns)
        assert len(self.all(verdict)) == len(patterns), self.text


class Doctor:
    def __init__(self, host, flags, under="", **variables):
        command = host.inside(*under.split(), COMMAND, "doctor", *flags.split())
        self.process = subprocess.Popen(
            command, env=ENVIRONMENT | variables, stdout=subprocess.PIPE, bufsize=0
        )
        host.network.enter_context(self.process)
        host.network.callback(self.process.kill)
        self.heard = b""

    def read_until(self, pattern):
        while not (match := re.search(pattern, self.heard.decode())):
            line = self.process.stdout.readline()
            assert line, self.heard
            self.heard += line
        return match

    def report(self):
        rest, _ = self.process.communicate(timeout=TIMEOUT_S)
        return Report((self.heard + rest).decode(), self.process.returncode)


def examine(host, flags, under="", **variables):
    return Doctor(host, flags, under, **variables).report()


def shell(host, script):
    subprocess.run(host.inside("sh", "-ec", script), env=ENVIRONMENT, check=True)

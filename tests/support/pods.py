"""The manifests of examples/kubernetes, run in namespaces.

    with Cluster(python, module="nixl", environment={...}) as cluster:
        outcomes = cluster.move_cache()  # by role

Each Deployment gets a pod with its own network, PID, mount, IPC and UTS namespaces, and with the
user, the read-only root and the variables that it declares. A router joins the pods, and forwards
only what the NetworkPolicy allows.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import yaml
from network_hosts import ENVIRONMENT, Network

HERE = Path(__file__).resolve().parent
MANIFESTS = HERE.parents[1] / "examples/kubernetes"
ROLES = "prefill", "decode"


def manifests(kind):
    files = sorted(MANIFESTS.glob("*.yaml"))
    everything = [one for file in files for one in yaml.safe_load_all(file.read_text())]
    return {one["metadata"]["name"]: one["spec"] for one in everything if one["kind"] == kind}


def selects(labels, pod):
    return labels.items() <= pod.labels.items()


class Pod:
    def __init__(self, name, template, host, number):
        self.name, self.host = name, host
        self.labels = template["metadata"]["labels"]
        (self.container,) = template["spec"]["containers"]
        self.security = template["spec"]["securityContext"] | self.container["securityContext"]
        self.address, self.gateway = f"10.{number}.0.2", f"10.{number}.0.1"
        self.node = name
        self.volume = ""  # where it mounts the node's shared folder, under /mnt
        self.environment = {}

    def variables(self, secret):
        return {
            one["name"]: secret if "valueFrom" in one else one["value"]
            for one in self.container["env"]
        }

    def as_its_user(self):
        user, group = self.security["runAsUser"], self.security["runAsGroup"]
        if os.geteuid():
            return ["unshare", f"--map-user={user}", f"--map-group={group}"]
        # It keeps leave to read, since the interpreter may lie in root's home.
        reading = "-all,+dac_read_search"
        return [
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"),
            *(f"--{kind}={reading}" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
            "--securebits=+no_setuid_fixup",
            "--pdeathsig=keep",
        ]


class Cluster(Network):
    """`python` runs the workers, which import NIXL's interface as `module`. `environment` adds to
    the manifests' variables. The pods are on two nodes until a test changes their `node`."""

    def __init__(self, python=sys.executable, *, module="kvferry.nixl", environment=None):
        super().__init__()
        self.python, self.module, self.environment = python, module, environment or {}
        self.secret = secrets.token_hex(16)
        self.pods = {}

    def __enter__(self):
        with Network() as unless_built:
            unless_built.push(self)
            self._build()
            unless_built.pop_all()
        return self

    def _build(self):
        self.files = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-pods-")))
        self.volume = self.files / "volume"
        self.volume.mkdir()
        self.volume.chmod(0o777)
        self.router = self.add_host()
        self.on_router("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
        deployments = manifests("Deployment")
        for number, role in enumerate(ROLES, 1):
            pod = self.pods[role] = Pod(
                role, deployments[role]["template"], self.add_host(), number
            )
            pod.interface, _ = self.connect(
                pod.host, f"{pod.address}/24", self.router, f"{pod.gateway}/24"
            )
            pod.host.ip(f"route add default via {pod.gateway}")
            (self.files / f"{role}.boot_id").write_text(f"{uuid.uuid4()}\n")

        service = manifests("Service")["prefill"]
        (behind,) = (pod for pod in self.pods.values() if selects(service["selector"], pod))
        (self.metadata_port,) = (one["port"] for one in service["ports"])
        assert self.metadata_port in [one["containerPort"] for one in behind.container["ports"]]
        self.resolve_prefill_to(behind.address)
        self.apply_policies(manifests("NetworkPolicy").values())

    def on_router(self, *command, text=None):
        subprocess.run(
            self.router.inside(*command), input=text, env=ENVIRONMENT, text=True, check=True
        )

    def resolve_prefill_to(self, address):
        """None leaves the name unknown. Running pods see the change."""
        entry = f"{address} prefill\n" if address else ""
        (self.files / "hosts").write_text(f"127.0.0.1 localhost\n{entry}")

    def _allowed(self, policies, direction, pod, other):
        """What the policies let `pod` take from or send to the other pod, as nft's matches."""
        peers = {"ingress": "from", "egress": "to"}[direction]
        for policy in policies:
            if not selects(policy["podSelector"]["matchLabels"], pod):
                continue
            for rule in policy[direction]:
                selectors = [one["podSelector"] for one in rule[peers] if "podSelector" in one]
                if any(selects(one["matchLabels"], other) for one in selectors):
                    for one in rule["ports"]:
                        ports = (
                            f"{one['port']}-{one['endPort']}" if "endPort" in one else one["port"]
                        )
                        yield f"{one['protocol'].lower()} dport {ports}"

    def apply_policies(self, policies):
        """Replaces the firewall. A packet must pass both pods' rules."""
        chains = []
        for direction, ours, theirs in ("egress", "saddr", "daddr"), ("ingress", "daddr", "saddr"):
            rules = ["ct state established,related accept"]
            for pod in self.pods.values():
                (other,) = (one for one in self.pods.values() if one is not pod)
                ends = f"ip {ours} {pod.address} ip {theirs} {other.address}"
                allowed = self._allowed(policies, direction, pod, other)
                rules += [f"{ends} {match} accept" for match in allowed]
            hook = "type filter hook forward priority 0; policy drop"
            chains.append(f"chain on_{direction} {{ {hook}; {'; '.join(rules)}; }};")
        self.nft("inet firewall", " ".join(chains))

    def nft(self, table, chains):
        """Replaces a table of the router's."""
        script = f"table {table}\ndelete table {table}\ntable {table} {{ {chains} }}\n"
        self.on_router("nft", "-f", "-", text=script)

    def run(self, role, *arguments):
        """Starts Python in a pod, and returns the process once it has printed a line."""
        pod = self.pods[role]
        environment = ENVIRONMENT | pod.variables(self.secret) | self.environment | pod.environment
        environment |= {
            "POD_FILES": str(self.files),
            "POD_NODE": pod.node,
            "POD_VOLUME": pod.volume,
            "POD_READ_ONLY": "1" if pod.security["readOnlyRootFilesystem"] else "",
        }
        command = pod.host.inside(
            *("unshare", "--mount", "--ipc", "--uts", "--pid", "--kill-child", "--mount-proc"),
            *("sh", HERE / "pod.sh", role, *pod.as_its_user()),
            *(self.python, *arguments),
        )
        log = self.enter_context(self.log_of(role).open("w"))
        try:
            return self.start(command, env=environment, stderr=log)[0]
        except AssertionError as error:
            raise AssertionError(self.log_of(role).read_text()) from error

    def log_of(self, role):
        return self.files / f"{role}.log"

    def start_worker(self, role, **options):
        """`options` may have `backend`, and `allocate` for memory from malloc_passthru()."""
        arguments = self.module, role, str(self.metadata_port), json.dumps(options)
        return self.run(role, HERE / "pod_worker.py", *arguments)

    def outcomes(self, workers):
        found = {}
        for role in reversed(ROLES):
            line = workers[role].stdout.readline()
            assert line, "".join(self.log_of(one).read_text() for one in ROLES)
            found[role] = json.loads(line)
        assert found["decode"]["intact"], found
        assert found["prefill"]["notification"] == "read", found
        return {role: one | {"log": self.log_of(role).read_text()} for role, one in found.items()}

    def move_cache(self, **options):
        """Starts decode and then prefill, checks the move, and returns their outcomes."""
        with self.scope():
            workers = {role: self.start_worker(role, **options) for role in reversed(ROLES)}
            found = self.outcomes(workers)
            for worker in workers.values():
                worker.stdin.close()
            assert not any(worker.wait() for worker in workers.values())
            return found

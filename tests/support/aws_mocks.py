"""One loopback server that plays S3, STS, the container endpoint and instance metadata.

It refuses to start where there is a route to anything but loopback.
"""

import http.server
import json
import re
import ssl
import threading
import time
from urllib.parse import parse_qsl

# Runs a command in a network namespace that has only loopback, and a mount namespace.
ISOLATED = [
    *("unshare", "--map-root-user", "--mount", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]
STS_NAMES = ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, text=""):
        self.send_response(status)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    @property
    def signer(self):
        match = re.search("Credential=(.*?)/", self.headers["Authorization"] or "")
        return match and match[1]

    def do_HEAD(self):
        aws, key = self.server, self.signer
        aws.signers.append(key)
        token, expiry = aws.issued.get(key, (None, float("inf")))
        is_valid = self.headers["x-amz-security-token"] == token and time.time() < expiry
        if not is_valid or key in aws.revoked:
            aws.refusals += 1
        self.answer(200 if is_valid and key not in aws.revoked else 400)

    def give(self, request, describe):
        aws = self.server
        aws.requests.append(request)
        aws.may_answer.wait(120)
        if aws.failure:
            self.answer(*aws.failure)
            return
        key, expiry = f"KEY{len(aws.issued) + 1}", int(time.time()) + aws.lifetime_s
        aws.issued[key] = (f"token-of-{key}", expiry)
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expiry))
        self.answer(200, describe((key, f"secret-of-{key}", f"token-of-{key}", date)))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))

        def describe(values):
            text = "".join(f"<{n}>{v}</{n}>" for n, v in zip(STS_NAMES, values, strict=True))
            for name in ("Credentials", f"{form['Action']}Result", f"{form['Action']}Response"):
                text = f"<{name}>{text}</{name}>"
            return text

        self.give(form | {"signer": self.signer, "host": self.headers["Host"]}, describe)

    def do_PUT(self):
        self.server.requests.append({"path": self.path})
        self.answer(200, "session")

    def do_GET(self):
        if self.headers["Range"]:
            self.server.signers.append(self.signer)
            if self.server.troubles:
                self.answer(400, f"<Error><Code>{self.server.troubles.pop()}</Code></Error>")
            else:
                self.answer(200, "x")
            return
        if self.path.endswith("/security-credentials/"):
            self.answer(200, "node")
            return
        names = ("AccessKeyId", "SecretAccessKey", "Token", "Expiration")
        request = {"path": self.path, "authorization": self.headers["Authorization"]}
        self.give(request, lambda values: json.dumps(dict(zip(names, values, strict=True))))


class Aws(http.server.ThreadingHTTPServer):
    def __init__(self, certificate=None):
        with open("/proc/net/route") as routes:
            assert len(routes.readlines()) <= 1, "this is no isolated namespace"
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_name("key.pem"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.signers = [], []  # for credentials, and to S3
        self.issued, self.revoked, self.refusals = {}, set(), 0
        self.troubles = []  # S3's codes for the next GETs
        self.lifetime_s, self.failure = 3600, None
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Clients are meant to go away."""

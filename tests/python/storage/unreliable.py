"""A front for the S3 server that records requests, and misbehaves when it is told to."""

import contextlib
import http.client
import http.server
import threading


def refuse(status, code, message="", headers=()):
    def fault(exchange):
        exchange.take_body()
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        exchange.answer(status, headers, body.encode())

    return fault


def die(exchange):
    """In the middle of whichever body carries the data."""
    if exchange.command == "GET":
        exchange.answer(*exchange.forward(), cut=True)
    elif exchange.command == "PUT":
        exchange.rfile.read(1000)
    exchange.close_connection = True


def stall(exchange):
    """Until the front is resumed. A GET then brings the second half of its data."""
    front = exchange.server
    if exchange.command == "GET":
        status, headers, body = exchange.forward()
        exchange.answer(status, headers, body, cut=True)
    front.stalled.set()
    front.resumed.wait(60)
    if exchange.command == "GET":
        exchange.wfile.write(body[len(body) // 2 :])
    exchange.close_connection = True


def send_blanks(exchange):
    """Until the front is resumed, as a server does while it completes an upload."""
    exchange.take_body()
    exchange.send_response_only(200)
    exchange.end_headers()
    exchange.close_connection = True
    while not exchange.server.resumed.wait(0.005):
        exchange.wfile.write(b" ")


def lose_answer(exchange):
    exchange.forward()
    exchange.close_connection = True


class _Exchange(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.client_address)
        with contextlib.suppress(ConnectionError):
            super().handle()

    def take_body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def forward(self):
        body = self.take_body()
        if len(body) < int(self.headers["Content-Length"] or 0):
            raise ConnectionAbortedError
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.back)) as back:
            back.request(self.command, self.path, body, dict(self.headers))
            answer = back.getresponse()
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            return answer.status, headers, answer.read()

    def answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def serve(self):
        if fault := self.server.fault_for(self):
            fault(self)
        else:
            self.answer(*self.forward())

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = serve


class Unreliable(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, back_port):
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.back = back_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.connections = [], [], []
        self.stalled, self.resumed = threading.Event(), threading.Event()
        self._rules, self._lock = [], threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def misbehave(self, fault, *containing, times=1_000_000):
        """For requests whose line, such as "PUT /cache/key?partNumber=2&...", has those texts."""
        self._rules.append([fault, containing, times])

    def recover(self):
        self._rules.clear()

    def fault_for(self, exchange):
        line = f"{exchange.command} {exchange.path}"
        with self._lock:
            self.requests.append(line)
            self.headers.append(exchange.headers)
            for rule in self._rules:
                if rule[2] and all(text in line for text in rule[1]):
                    rule[2] -= 1
                    return rule[0]
        return None

    def __exit__(self, *exception):
        self.resumed.set()
        self.shutdown()
        self.server_close()

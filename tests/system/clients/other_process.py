"""The far end of a transfer: an object that lives in a process of its own."""

import multiprocessing
import pickle
import traceback
from contextlib import contextmanager

_CALL_TIMEOUT_S = 600


# Connection.send() is avoided: torch teaches it to put tensors in shared memory.
def _send(connection, message):
    connection.send_bytes(pickle.dumps(message))


def _serve(connection, factory, arguments):
    target = factory(*arguments)
    while call := connection.recv():
        method, arguments = call
        try:
            _send(connection, (getattr(target, method)(*arguments), None))
        except Exception:
            _send(connection, (None, traceback.format_exc()))


class _Proxy:
    def __init__(self, connection, pid):
        self._connection = connection
        self.pid = pid

    def __getattr__(self, method):
        def call(*arguments):
            _send(self._connection, (method, arguments))
            if not self._connection.poll(_CALL_TIMEOUT_S):
                raise TimeoutError(f"{method}() has not returned in {_CALL_TIMEOUT_S} s")
            result, failure = self._connection.recv()
            if failure:
                raise RuntimeError(f"{method}() failed in the other process:\n{failure}")
            return result

        return call


@contextmanager
def in_other_process(factory, *arguments, exits=True):
    """Yields a proxy for factory(*arguments), and checks that its process exits cleanly."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, factory, arguments))
    process.start()
    far.close()
    try:
        yield _Proxy(near, process.pid)
        if exits:
            _send(near, None)
            process.join(_CALL_TIMEOUT_S)
            assert process.exitcode == 0
    finally:
        process.kill()
        process.join()

"""play.py PACKAGE REPORT SEED...: plays random calls on two agents, and records each outcome.

The calls depend on the seed and on earlier outcomes alone, so two libraries that behave alike give
equal records. Nothing is played whose result NIXL leaves undefined, or that is listed as a
difference in docs/migrating-from-nixl.md.
"""

import importlib
import json
import random
import sys
import time
import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

STEPS = 300
STEPS_WITH_REMOVALS = 150
TIMEOUT_S = 60
SLOTS = 4  # of memory, each registered whole or not at all, with a gap after it
BLOCK = 256
BLOCKS = 32  # in a slot
SLOT_BYTES = BLOCKS * BLOCK
FAILED = object()


@dataclass
class Prepared:
    handle: object
    peer: str
    lengths: list


@dataclass
class Request:
    handle: object
    peer: str
    message: bytes
    is_stale: bool = False  # Its peer has been removed.


class Side:
    def __init__(self, nixl, name, seed):
        # NIXL's progress thread never sleeps, so settle() polls both agents instead.
        config = nixl.nixl_agent_config(enable_prog_thread=False, capture_telemetry=True)
        self.name = name
        self.agent = nixl.nixl_agent(name, config)
        self.memory = np.frombuffer(bytearray(seed.randbytes(2 * SLOTS * SLOT_BYTES)), np.uint8)
        self.registered = Counter()
        self.lists = []
        self.requests = []
        self.due = 0  # notifications that have been sent to this side, and not consumed

    def address(self, slot, block=0):
        return self.memory.ctypes.data + 2 * slot * SLOT_BYTES + block * BLOCK

    def regions(self, slots):
        rows = [(self.address(slot), SLOT_BYTES, 0, "") for slot in slots]
        return self.agent.get_reg_descs(rows, "DRAM")

    def held(self):
        return sum(map(len, self.agent.update_notifs().values()))

    def release_all(self):
        for item in self.requests + self.lists:
            item.handle.release()
        self.requests, self.lists = [], []


class Game:
    def __init__(self, nixl, seed):
        self.nixl = nixl
        self.random = random.Random(seed)
        self.sides = {name: Side(nixl, name, self.random) for name in ("left", "right")}
        self.record = []
        # NIXL loses messages between agents of which one has removed the other, even after adding
        # it again. From then on, only those are played that must be refused.
        self.parted = False

    def play(self):
        moves = {
            self.register: 5,
            self.load_metadata: 6,
            self.load_partial_metadata: 2,
            self.check_metadata: 4,
            self.prepare: 14,
            self.pick: 14,
            self.initialize: 8,
            self.run: 16,
            self.release: 2,
            self.notify: 4,
            self.consume: 4,
            self.edit_list: 3,
            self.misuse: 3,
        }
        removals = {self.deregister: 4, self.remove_peer: 4}
        for weights, steps in (moves, STEPS), (moves | removals, STEPS_WITH_REMOVALS):
            for move in self.random.choices(list(weights), list(weights.values()), k=steps):
                move(*self.random.sample(list(self.sides.values()), 2))
        for side in self.sides.values():
            side.release_all()
        # Last, because NIXL's metadata no longer loads after this has failed.
        for side, name in zip(self.sides.values(), ("VRAM", "cuda"), strict=True):
            host = [(side.address(0), SLOT_BYTES, 0, "")]
            self.call(side.agent, "register_memory", host, name, about="host memory as VRAM")
        return self.record

    def call(self, owner, method, *args, about="", show=None, **keywords):
        """`about` stands for the arguments, whose addresses differ from run to run."""
        try:
            result = getattr(owner, method)(*args, **keywords)
        except Exception as error:
            classes = [kind.__name__ for kind in type(error).__mro__]
            public = next(name for name in classes if name.endswith(("Error", "Exception")))
            self.record.append([method, str(about), f"raises {public}"])
            return FAILED
        is_plain = isinstance(result, int | str | bytes | tuple | None)
        shown = show(result) if show else result if is_plain else type(result).__name__
        self.record.append([method, str(about), repr(shown)])
        return result

    def rarely(self):
        return self.random.random() < 0.06

    def settle(self, is_settled):
        deadline = time.monotonic() + TIMEOUT_S
        sides = self.sides.values()
        # Both agents are polled in every round.
        while sum(side.held() < side.due for side in sides) + (not is_settled()):
            assert time.monotonic() < deadline, self.record[-5:]

    def some_slots(self):
        return self.random.sample(range(SLOTS), self.random.randint(1, 2))

    def some_message(self):
        return self.random.choice([b"", b"a", b"ab\0c", self.random.randbytes(20000)])

    def some_target(self, me, other):
        """A side, and the name to call it by."""
        side = self.random.choice([me, other, other])
        return side, "nobody" if self.rarely() else side.name

    def some_runs(self, side, remote, length):
        """Rows of N x 5. Local and remote blocks lie in opposite halves of a slot, and no block
        occurs twice, because the order of overlapping copies is undefined."""
        usable = [slot for slot in range(SLOTS) if side.registered[slot] and not self.rarely()]
        rows = []
        for slot in self.random.sample(usable or [0], min(2, len(usable) or 1)):
            first = self.random.randrange(4) + (BLOCKS // 2 if remote else 0)
            stride, count = self.random.choice([1, 1, 2]) * BLOCK, self.random.randint(2, 6)
            rows.append([side.address(slot, first), length, 0, stride, count])
        if self.rarely():
            column, change = self.random.choice([(0, SLOT_BYTES), (1, SLOT_BYTES), (2, 1)])
            rows[-1][column] += change
        return rows

    def some_blocks(self, side, remote, length):
        return blocks_of(self.some_runs(side, remote, length))

    def relative(self, side, rows):
        return [(row[0] - side.address(0), *row[1:]) for row in rows]

    def register(self, me, other):
        slots = self.some_slots()
        rows = [(me.address(slot), SLOT_BYTES, 0) for slot in slots]
        given = self.random.choice([np.array(rows), [(*row, "") for row in rows]])
        backends = self.random.choice([[], ["UCX"]])
        self.call(me.agent, "register_memory", given, "DRAM", backends, about=(me.name, slots))
        me.registered.update(slots)

    def deregister(self, me, other):
        # NIXL protects neither handles nor peers from this.
        me.release_all()
        other.release_all()
        self.remove_peer(other, me)
        slots = self.some_slots()
        slots = [slot for slot in slots if not me.registered[slot]] or slots
        if self.call(me.agent, "deregister_memory", me.regions(slots), about=slots) is FAILED:
            return
        # Repeats go too, because NIXL's loopback loses them all with the first.
        for slot in slots:
            for _ in range(me.registered.pop(slot) - 1):
                self.call(me.agent, "deregister_memory", me.regions([slot]), about=slot)

    def load_metadata(self, me, other):
        source = me if self.rarely() else other
        blob = source.agent.get_agent_metadata()
        self.call(me.agent, "add_remote_agent", blob, about=(me.name, source.name))

    def load_partial_metadata(self, me, other):
        if not other.registered.total():
            return
        slots, addresses = self.some_slots(), self.random.random() < 0.5
        about = (other.name, slots, addresses)
        regions = other.regions(slots)
        blob = self.call(
            other.agent, "get_partial_agent_metadata", regions, addresses, about=about, show=type
        )
        if blob is not FAILED:
            self.call(me.agent, "add_remote_agent", blob, about=about)

    def remove_peer(self, me, other):
        self.call(me.agent, "remove_remote_agent", other.name, about=other.name)
        self.parted = True
        for request in me.requests:
            request.is_stale |= request.peer == other.name

    def check_metadata(self, me, other):
        rows = self.some_blocks(other, True, BLOCK)
        descs = self.random.choice([None, me.agent.get_xfer_descs(rows, "DRAM")])
        about = (other.name, descs and self.relative(other, rows))
        self.call(me.agent, "check_remote_metadata", other.name, descs, about=about)

    def prepare(self, me, other):
        side, name = me, self.random.choice(["", "NIXL_INIT_AGENT"])
        if remote := self.random.random() < 0.6:
            side, name = self.some_target(me, other)
        runs = self.some_runs(side, remote, 100 if self.rarely() else BLOCK)
        rows = blocks_of(runs)
        forms = [rows, np.array(rows), np.array(runs, np.uint64)]
        form = self.random.randrange(len(forms))
        about = (me.name, name, form, self.relative(side, runs))
        handle = self.call(me.agent, "prep_xfer_dlist", name, forms[form], "DRAM", about=about)
        if handle is not FAILED:
            me.lists.append(Prepared(handle, name if remote else "", [row[1] for row in rows]))

    def pick(self, me, other):
        locals_ = [item for item in me.lists if not item.peer]
        remotes = [item for item in me.lists if item.peer]
        if not locals_ or not remotes:
            return
        local, remote = (self.random.choice(items[-3:]) for items in (locals_, remotes))
        if self.rarely():
            local, remote = remote, local
        count = self.random.randint(1, min(len(local.lengths), len(remote.lengths)))
        ours, theirs = (
            self.random.sample(range(len(item.lengths)), count) for item in (local, remote)
        )
        if self.random.random() < 0.6:
            ours, theirs = sorted(ours), sorted(theirs)
        if self.rarely():
            theirs = self.random.choice([theirs[1:], [-1, *theirs[1:]], [*theirs[1:], 999]])
        form = self.random.choice([list, tuple, np.int32, np.int64])
        operation, message = self.random.choice(["READ", "WRITE"]), self.some_message()
        skip_merge = self.random.random() < 0.2
        handle = self.call(
            me.agent,
            "make_prepped_xfer",
            *(operation, local.handle, form(ours), remote.handle, form(theirs), message),
            skip_desc_merge=skip_merge,
            about=(me.name, operation, local.peer, ours, remote.peer, theirs, skip_merge),
        )
        if handle is not FAILED:
            me.requests.append(Request(handle, remote.peer, message))

    def initialize(self, me, other):
        side, name = self.some_target(me, other)
        length = self.random.choice([1, 100, BLOCK])
        ours, theirs = self.some_blocks(me, False, length), self.some_blocks(side, True, length)
        ours = ours[: len(theirs)]
        theirs = [(far[0], near[1], far[2]) for near, far in zip(ours, theirs, strict=False)]
        operation, message = self.random.choice(["READ", "WRITE"]), self.some_message()
        descs = [me.agent.get_xfer_descs(rows, "DRAM") for rows in (ours, theirs)]
        about = (me.name, operation, self.relative(me, ours), name, self.relative(side, theirs))
        handle = self.call(
            me.agent, "initialize_xfer", operation, *descs, name, message, about=about
        )
        if handle is FAILED:
            return
        me.requests.append(Request(handle, name, message))
        # Only now, because a call with two faults may be refused for either.
        if self.random.random() < 0.2:
            descs[1].remDesc(0)
            if self.random.random() < 0.5:
                descs[1].append((theirs[0][0], length + 1, 0))
            self.call(me.agent, "initialize_xfer", operation, *descs, name, about="unequal")

    def run(self, me, other):
        if not me.requests:
            return
        request = self.random.choice(me.requests[-4:])
        if self.parted and request.peer == other.name and not request.is_stale:
            return
        about = (me.name, me.requests.index(request), request.peer)
        if self.rarely() and not request.is_stale:
            self.call(me.agent, "check_xfer_state", request.handle, about=about)
        message = self.some_message() if self.random.random() < 0.3 else b""
        started = ("PROC", "DONE").__contains__
        state = self.call(me.agent, "transfer", request.handle, message, about=about, show=started)
        if state is FAILED:
            return
        request.message = message or request.message
        self.sides[request.peer].due += bool(request.message)
        self.settle(lambda: me.agent.check_xfer_state(request.handle) == "DONE")
        self.call(me.agent, "query_xfer_backend", request.handle, about=about)
        self.call(me.agent, "get_xfer_telemetry", request.handle, about=about, show=figures_of)
        for side in self.sides.values():
            self.record.append(["memory", side.name, str(zlib.crc32(side.memory))])
        # Fresh bytes, so that a repost which moved nothing would show.
        me.memory += np.uint8(self.random.randrange(1, 256))

    def release(self, me, other):
        for items, method in (
            (me.requests, "release_xfer_handle"),
            (me.lists, "release_dlist_handle"),
        ):
            if items:
                handle = items.pop(self.random.randrange(len(items))).handle
                self.call(me.agent, method, handle)
                self.call(handle, "release")

    def notify(self, me, other):
        side, name = self.some_target(me, other)
        if self.parted and name == other.name and me.agent.check_remote_metadata(name):
            return
        about = (me.name, name)
        if self.call(me.agent, "send_notif", name, self.some_message(), about=about) is not FAILED:
            side.due += 1
            self.settle(lambda: True)

    def consume(self, me, other):
        sender = self.random.choice([me.name, other.name])
        tag, is_prefix = self.random.choice([b"a", b"ab", b"\0c"]), self.random.random() < 0.5
        about = (me.name, sender, tag, is_prefix)
        me.due -= self.call(
            me.agent, "check_remote_xfer_done", sender, tag, tag_is_prefix=is_prefix, about=about
        )
        self.call(me.agent, "update_notifs", about=me.name, show=checksums_of)

    def edit_list(self, me, other):
        with_meta = self.random.random() < 0.5

        def desc():
            row = tuple(self.random.choice([0, 1, 2**64 - 1]) for _ in range(3))
            return (*row, self.random.choice(["", "key", b"\0|"])) if with_meta else row

        convert = me.agent.get_reg_descs if with_meta else me.agent.get_xfer_descs
        descs = convert([desc(), desc()], self.random.choice(sorted(me.agent.nixl_mems)))
        for _ in range(4):
            method, argument = self.random.choice(
                [("append", desc()), ("index", desc()), ("remDesc", self.random.randrange(4))]
            )
            self.call(descs, method, argument, about=argument)
        copy = me.agent.deserialize_descs(me.agent.get_serialized_descs(descs))
        self.call(copy, "__eq__", descs)
        self.call(copy, "__getstate__")
        self.call(copy, "getType", show=str)
        for position in range(copy.descCount()):
            self.call(copy, "__getitem__", position)

    def misuse(self, me, other):
        row = (me.address(0), 8, 0)
        descs, regions = me.agent.get_xfer_descs([row], "DRAM"), me.regions([0])
        calls = [
            ("get_xfer_descs", [row]),
            ("get_xfer_descs", [row], "TAPE"),
            ("get_xfer_descs", [], "DRAM"),
            ("get_xfer_descs", [list(row)], "DRAM"),
            ("get_xfer_descs", [(0, -1, 0)], "DRAM"),
            ("get_xfer_descs", [row, row[:2]], "DRAM"),
            ("get_xfer_descs", np.ones((2, 3), np.int32), "DRAM"),
            ("get_xfer_descs", np.ones((3, 2), np.int64).T, "DRAM"),
            ("get_xfer_descs", np.ones((2, 5), np.int64), "DRAM"),
            ("get_xfer_descs", regions),
            ("get_reg_descs", [row], "DRAM"),
            ("get_reg_descs", descs),
            ("get_remote_descs", [(*row, "peer")], "DRAM"),
            ("get_remote_descs", [row], "DRAM"),
            ("register_memory", [row], "DRAM"),
            ("register_memory", regions, None, ["GDS"]),
            ("register_memory", [(0, 8, 3, "")], "FILE"),
            ("prep_xfer_dlist", "", [row], "VRAM"),
            ("deregister_memory", descs),
            ("query_memory", regions, "UCX"),
            ("query_memory", regions, "GDS"),
            ("prep_xfer_dlist", "", [row]),
            ("prep_xfer_dlist", "", np.ones((1, 5), np.int64)),
            ("make_prepped_xfer", "COPY", None, [], None, []),
            ("initialize_xfer", "READ", [row], descs, me.name),
            ("add_remote_agent", b"garbage"),
            ("make_connection", "nobody"),
            ("remove_remote_agent", "nobody"),
            ("remove_remote_agent", me.name),
            ("check_remote_metadata", "nobody"),
            ("create_backend", "UCX"),
            ("create_backend", "PIGEON"),
            ("create_backend", "UCX", {"num_workers": 2}),
            ("send_local_metadata",),
            ("fetch_remote_metadata", other.name),
            ("invalidate_local_metadata",),
        ]
        number = self.random.randrange(len(calls))
        self.call(me.agent, *calls[number], about=f"misuse {number}")


def blocks_of(runs):
    return [
        (address + i * stride, length, device)
        for address, length, device, stride, count in runs
        for i in range(count)
    ]


def figures_of(telemetry):
    ordered = telemetry.startTime > 0 and telemetry.postDuration <= telemetry.xferDuration
    return telemetry.totalBytes, telemetry.descCount, ordered


def checksums_of(notifications):
    return {
        sender: list(map(zlib.crc32, notifications[sender])) for sender in sorted(notifications)
    }


def main(package, report, *seeds):
    nixl = importlib.import_module(package)
    records = {seed: Game(nixl, int(seed)).play() for seed in seeds}
    with open(report, "w") as file:
        json.dump(records, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

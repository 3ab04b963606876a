"""Measures one contender in one case."""

from fabric.cases import CASES, Case
from fabric.contenders import CONTENDERS
from fabric.cores import cores_awake
from fabric.network import SPINES, Fabric, Queue, build_fabric
from fabric.results import Cell
from fabric.traffic import Interruption, Traffic, hosts_of, start_traffic

SENT = "kvferry_spray_sent_bytes_total"
RESENT = "kvferry_spray_resent_bytes_total"
FAULTY_SPINE = SPINES[0]


def _apply_fault(fabric: Fabric, case: Case) -> Interruption | None:
    if case.slow_spine_mbit:
        fabric.set_speed(FAULTY_SPINE, case.slow_spine_mbit)
    if case.loss:
        fabric.lose(case.loss)
    if case.spine_dies_at_s:
        return Interruption(case.spine_dies_at_s, fabric.arm_death(FAULTY_SPINE))
    if case.spine_dies_at_s == 0:
        fabric.lose(1, (FAULTY_SPINE,))
    return None


def _totals(fabric: Fabric, case: Case) -> Queue:
    """What the senders put on the wire, and what any queue dropped."""
    queues = fabric.queues()
    senders = [queues[sender, "eth0"] for sender, _ in case.flows]
    return Queue(
        sum(queue.bytes for queue in senders),
        sum(queue.packets for queue in senders),
        sum(queue.drops for queue in queues.values()),
    )


def _repeat(cell: Cell, fabric: Fabric, traffic: Traffic, requests: int | None) -> None:
    case = CASES[cell.case]
    interruption = _apply_fault(fabric, case)
    before = _totals(fabric, case)
    sent_before, resent_before = traffic.counter(SENT), traffic.counter(RESENT)

    seconds: list[float] = []
    cell.seconds.append(seconds)
    # A spine can die only once under the same connections.
    for _ in range(1 if interruption else requests or case.requests):
        outcome = traffic.run(case.flow_bytes, case.patience_s, interruption)
        cell.skews_s.append(outcome.skew_s)
        if outcome.seconds is None:
            cell.stalls += 1
            break
        seconds.append(outcome.seconds)
        if requests is None and sum(seconds) > case.budget_s:
            break

    after = _totals(fabric, case)
    cell.wire_bytes += after.bytes - before.bytes
    cell.wire_packets += after.packets - before.packets
    cell.queue_drops += after.drops - before.drops
    sent, resent = traffic.counter(SENT), traffic.counter(RESENT)
    if sent is not None and resent is not None:
        cell.sent_bytes = (cell.sent_bytes or 0) + sent - (sent_before or 0)
        cell.resent_bytes = (cell.resent_bytes or 0) + resent - (resent_before or 0)


def measure(cell: Cell, python: str, repeats: int, requests: int | None) -> None:
    """Each repeat has a new fabric and new agents, and so draws its paths afresh."""
    case, contender = CASES[cell.case], CONTENDERS[cell.contender]
    flows = list(case.flows)
    for seed in range(1, repeats + 1):
        with (
            build_fabric(hosts_of(flows), case.spine_mbit, seed) as fabric,
            start_traffic(
                fabric, python, contender, flows, cell.operation, case.flow_bytes
            ) as traffic,
            cores_awake(),
        ):
            _repeat(cell, fabric, traffic, requests)

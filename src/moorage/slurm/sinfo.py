"""Lists the queues as partitions of this machine: sinfo [OPTION...]"""

from contextlib import suppress
from functools import cache

from moorage.host.client.options import is_in_queue
from moorage.model.errors import MoorageError
from moorage.slurm.columns import Field, format_table
from moorage.slurm.machine import machine
from moorage.slurm.options import Given, Options, refuse_arguments
from moorage.slurm.records import partition_name
from moorage.slurm.session import client, node_name, print_lines
from moorage.slurm.units import MIB

OPTIONS = Options("--partition,-p=+ --format,-o= --Format,-O= --noheader,-h --Node,-N --summarize,-s --all,-a --local")
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


@cache
def _default_queue() -> str | None:
    """Where the placement rules put a job of the caller that names no queue."""
    with suppress(MoorageError):
        trial = client().dry_run()
        return trial.start.queue if trial.start else trial.explanation.queue if trial.explanation else None
    return None


@cache
def _state() -> str:
    used = machine().used_cpus
    if client().server_info().drained:
        return "draining" if used else "drained"
    return "allocated" if used >= machine().cpus else "mixed" if used else "idle"


def _counts(used: int, total: int) -> str:
    """Allocated, idle, other and all."""
    other = total - used if _state().startswith("drain") else 0
    return f"{used}/{total - used - other}/{other}/{total}"


FIELDS: dict[str, Field[str]] = {
    "P": Field("PARTITION", lambda q: partition_name(q) + "*" * (q == _default_queue()), "Partition", is_text=True),
    "R": Field("PARTITION", partition_name, "PartitionName", is_text=True),
    "a": Field("AVAIL", lambda _: "up", "Available"),
    "l": Field("TIMELIMIT", lambda _: "n/a", "Time"),
    "D": Field("NODES", lambda _: 1, "Nodes"),
    "F": Field("NODES(A/I/O/T)", lambda _: _counts(bool(machine().used_cpus) * 1, 1), "NodeAIOT"),
    "t": Field("STATE", lambda _: _SHORT_STATES.get(_state(), _state()), "StateCompact"),
    "T": Field("STATE", lambda _: _state(), "StateLong"),
    "N": Field("NODELIST", lambda _: node_name(), "NodeList"),
    "n": Field("HOSTNAMES", lambda _: node_name(), "NodeHost"),
    "c": Field("CPUS", lambda _: machine().cpus, "CPUs"),
    "C": Field("CPUS(A/I/O/T)", lambda _: _counts(machine().used_cpus, machine().cpus), "CPUsState"),
    "m": Field("MEMORY", lambda _: machine().memory // MIB, "Memory"),
    "G": Field("GRES", lambda _: f"gpu:{machine().gpus}" if machine().gpus else "(null)", "Gres"),
    "f": Field("AVAIL_FEATURES", lambda _: "(null)", "Features"),
}


def main(given: Given, arguments: list[str]) -> None:
    refuse_arguments(arguments)
    asked = given.list("partition")
    queues = [queue for queue in machine().queues if not asked or any(is_in_queue(queue, name) for name in asked)]
    default = "%#P %.5a %.10l %.16F  %N" if "summarize" in given else "%#P %.5a %.10l %.6D %.6t %N"
    lines = format_table(given, "%#N %.6D %#P %6t" if "Node" in given else default, FIELDS, queues)
    print_lines(dict.fromkeys(lines))

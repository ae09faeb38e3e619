"""The jobs of one input, ready to be replayed on any cluster and at any load."""

from collections.abc import Sequence

from msgspec.structs import replace

from moorage.model.events import (
    Drain,
    Event,
    Observe,
    RemoveForeign,
    RemoveNode,
    Resume,
    SetForeign,
    SetNode,
    Submit,
    Update,
)
from moorage.simulator.from_recording import with_recorded_durations
from moorage.simulator.input.column_options import ColumnOptions
from moorage.simulator.input.detect import on_nodes, read_cluster, read_input
from moorage.simulator.input.workload import Workload, unplaced


class Scenario:
    def __init__(self, path: str, columns: Sequence[str] = (), load: float = 1, reschedules: bool = False) -> None:
        """`reschedules` says that a recording will not run under its own configuration and on its own nodes."""
        self._options = ColumnOptions(columns)
        content = read_input(path, self._options)
        if isinstance(content, Workload) and (reschedules or load != 1):
            content = with_recorded_durations(content)
        if load != 1:
            from moorage.simulator.input.load import scale_trace, scale_workload

            content = scale_workload(content, load) if isinstance(content, Workload) else scale_trace(content, load)
        self._content = content

    def workload(self, nodes: Sequence[str], replace_nodes: bool = False) -> Workload:
        """`nodes` are as `--nodes` takes them. They add to a workload's own, unless they replace them."""
        content = self._content
        if replace_nodes and isinstance(content, Workload):
            content = _without_nodes(content)
        return on_nodes(content, read_cluster(nodes, self._options))

    def check_columns(self) -> None:
        """Call it when all clusters have been read."""
        self._options.check_all_found()


def _without_nodes(workload: Workload) -> Workload:
    events: list[Event] = []
    for event in workload.events:
        if isinstance(event, Submit):
            events.append(replace(event, tasks=[unplaced(group) for group in event.tasks if not group.required_node]))
        elif isinstance(event, Update):
            events.append(replace(event, task=unplaced(event.task)))
        elif not isinstance(event, SetNode | RemoveNode | SetForeign | RemoveForeign | Observe | Drain | Resume):
            events.append(event)
    note = "The workload's own nodes are left out, with their drains, foreign use and the tasks that require them."
    has_nodes = len(events) < len(workload.events)
    return replace(workload, events=events, notes=(*workload.notes, note) if has_nodes else workload.notes)

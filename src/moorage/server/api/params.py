"""The parameters that the API and the pages take."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.events import Outcome
from moorage.model.history import MAX_USAGE_ROWS, Grouping, Moment, Text
from moorage.model.reasons import JobState, TaskState
from moorage.model.views import MAX_PAGE
from moorage.runtime.whatif import CONFIG_HORIZON

_YEAR = 365 * 86_400

NodeOrder = Literal["name", "free-gpus", "free-cpus", "free-memory", "tasks"]
Duration = Annotated[float, Meta(ge=0, le=_YEAR)]


class Params(Struct, frozen=True, kw_only=True):
    pass


class Paging(Params, frozen=True, kw_only=True):
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 50


class QueueParams(Paging, frozen=True, kw_only=True):
    partition: Text | None = None
    under: Annotated[Text, Meta(description="This queue and those below it.")] = "root"


class JobParams(Paging, frozen=True, kw_only=True):
    partition: Text | None = None
    queue: Annotated[Text, Meta(description="In this queue or below it.")] | None = None
    user: Text | None = None
    state: JobState | Literal["waiting", "active", "finished"] | None = None
    outcome: Annotated[Outcome, Meta(description="How it ended.")] | None = None
    search: Annotated[
        Text, Meta(description="Words that are each part of the id, name, user or queue, in any case.")
    ] = ""
    ended_before: Annotated[Moment, Meta(description="Only jobs that ended before this time.")] | None = None


class TaskParams(Paging, frozen=True, kw_only=True):
    state: TaskState | None = None


class PartitionParams(Params, frozen=True, kw_only=True):
    partition: Text | None = None


class NodeParams(Paging, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=250)] = 50
    partition: Text | None = None
    search: Annotated[
        Text, Meta(description="Words that are each part of the id, a label's value or a GPU model, or `label=value`.")
    ] = ""
    model: Annotated[Text, Meta(description="With GPUs of this model.")] | None = None
    free_gpus: Annotated[int, Meta(ge=0, le=2**31, description="With at least so many whole GPUs free.")] = 0
    state: Literal["schedulable", "cordoned", "failed-gpu"] | None = None
    sort: NodeOrder = "name"


class PeriodParams(Params, frozen=True, kw_only=True):
    period: (
        Annotated[Text, Meta(description="Such as `2026-10`, `7d`, `last-month` or `all`. By default, `30d`.")] | None
    ) = None
    since: Annotated[Text, Meta(description="A date, a time, seconds since the epoch, or a time ago.")] | None = None
    until: Annotated[Text, Meta(description="Like `since`. A day or a month is included.")] | None = None
    user: Text | None = None
    queue: Annotated[Text, Meta(description="In this queue or below it.")] | None = None


class UsageParams(PeriodParams, frozen=True, kw_only=True):
    by: Grouping = "user"
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_USAGE_ROWS)] = 50


class TraceParams(PeriodParams, frozen=True, kw_only=True):
    nodes: Annotated[bool, Meta(description="Whether to begin with the present nodes.")] = True
    after_time: Moment | None = None
    after_job: Text = ""


class EvictionParams(Paging, frozen=True, kw_only=True):
    job: Annotated[Text, Meta(description="Evictions of this job's tasks, or made for this job.")] | None = None


class TimelineParams(Params, frozen=True, kw_only=True):
    partition: Text | None = None
    seconds: Annotated[Duration, Meta(description="How far back; all that is kept if absent.")] | None = None


class PreviewParams(Params, frozen=True, kw_only=True):
    horizon: Annotated[Duration, Meta(description="How many seconds to look ahead.")] = CONFIG_HORIZON

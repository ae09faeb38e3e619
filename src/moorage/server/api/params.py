"""The parameters that the API and the pages take."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from moorage.model.reasons import JobState
from moorage.model.views import MAX_PAGE, TaskState
from moorage.runtime.outcomes import Outcome
from moorage.runtime.whatif import CONFIG_HORIZON

_YEAR = 365 * 86_400

Text = Annotated[str, Meta(max_length=8192)]
Span = Annotated[float, Meta(ge=0, le=_YEAR)]


class Question(Struct, frozen=True, kw_only=True):
    pass


class Paging(Question, frozen=True, kw_only=True):
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 50


class AboutQueues(Paging, frozen=True, kw_only=True):
    partition: Text | None = None
    under: Annotated[Text, Meta(description="This queue and those below it.")] = "root"


class AboutJobs(Paging, frozen=True, kw_only=True):
    partition: Text | None = None
    queue: Annotated[Text, Meta(description="In this queue or below it.")] | None = None
    user: Text | None = None
    state: JobState | Literal["waiting", "active", "finished"] | None = None
    outcome: Annotated[Outcome, Meta(description="How it ended on a host.")] | None = None
    search: Annotated[
        Text, Meta(description="Words that are each part of the id, name, user or queue, in any case.")
    ] = ""


class AboutTasks(Paging, frozen=True, kw_only=True):
    state: TaskState | None = None


class AboutNodes(Paging, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=250)] = 50
    partition: Text | None = None
    search: Annotated[Text, Meta(description="Part of the id, in any case, or a label as `name=value`.")] = ""


class AboutEvictions(Paging, frozen=True, kw_only=True):
    job: Annotated[Text, Meta(description="Suffered by this job, or made for it.")] | None = None


class AboutUsage(Question, frozen=True, kw_only=True):
    partition: Text | None = None
    seconds: Annotated[Span, Meta(description="How far back; all that is kept if absent.")] | None = None


class AboutFuture(Question, frozen=True, kw_only=True):
    horizon: Annotated[Span, Meta(description="How many seconds to look ahead.")] = CONFIG_HORIZON

"""Reading a partition's tree of queues. Bounds are checked on the way down, and guarantees summed on the way up."""

from collections import ChainMap, Counter

from msgspec import Struct

from moorage.config.acl import NOBODY, Acl, parse_acl
from moorage.config.limits import Entry, allowances, excesses, read_entries
from moorage.config.names import MAX_QUEUE_DEPTH, QUEUE_GRAMMAR, ROOT, is_queue_name
from moorage.config.placement import RECOVERY_QUEUE
from moorage.config.policy import Allowance, Properties, QueuePolicy, Template, effective_guarantee
from moorage.config.properties import SORT_POLICY, inherit, read_properties
from moorage.config.section import Section
from moorage.model.errors import quoted
from moorage.model.quantity import MEMORY, UNIT
from moorage.model.resources import UNLIMITED, Limit

_QUEUE_KEYS = (
    *("name", "parent", "queues", "resources", "maxapplications"),
    *("submitacl", "adminacl", "properties", "childtemplate", "limits"),
)
_TEMPLATE_KEYS = ("maxapplications", "properties", "resources")
_RESOURCE_KEYS = ("guaranteed", "max")
_SUSPICIOUS_MEMORY = 1_000_000 * UNIT


class _Inherited(Struct, frozen=True):
    """What a queue inherits from its ancestors."""

    is_open: bool
    """Whether an ACL admits everybody."""
    max: Limit
    max_jobs: int
    properties: Properties
    template: Template | None
    user_limits: ChainMap[str, Allowance]
    group_limits: ChainMap[str, Allowance]


class TreeReader:
    def __init__(self, partition: Section, quota_preemption: bool, creates_queues: bool) -> None:
        self._partition = partition
        self._quota_preemption = quota_preemption
        self._creates_queues = creates_queues
        self.queues: dict[str, QueuePolicy] = {}
        self.marked_parents = {ROOT}

    def read(self) -> QueuePolicy:
        """The root. If the file's top level is anything but one queue called root, one is put above it."""
        if "queues" not in self._partition:
            self._partition.error("queues", "the partition has no `queues`; add at least `queues: [{name: root}]`")
        top = self._partition.sections("queues")
        if len(top) == 1 and top[0].text("name").lower() == ROOT:
            section, top = top[0], []
        else:
            section = self._partition.section(ROOT)
        above = _Inherited(False, UNLIMITED, 0, Properties(), None, ChainMap(), ChainMap())
        root, _ = self._read_queue(section, ROOT, above, top)
        acls = (acl for queue in self.queues.values() for acl in (queue.submit_acl, queue.admin_acl))
        if all(acl == NOBODY for acl in acls):
            self._partition.warn("queues", "no ACL admits anybody; to let everybody in, give root `submitacl: '*'`")
        return root

    def _read_queue(
        self, section: Section, path: str, above: _Inherited, top_level: list[Section]
    ) -> tuple[QueuePolicy, Limit]:
        """A queue, and the guarantee that it counts for in its parent."""
        section.queue = path
        section.expect(_QUEUE_KEYS)
        child_sections = top_level or section.sections("queues")
        is_leaf = self._is_leaf(section, path, bool(child_sections))
        own_max, guaranteed = _read_resources(section, is_root=path == ROOT)
        if over := excesses(own_max, above.max):
            section.section("resources").error("max", f"its max is above that of an ancestor ({over}); lower it")
        max_jobs = _read_max_jobs(section, above.max_jobs)
        entries = self._read_limits(section, path, Allowance(own_max, max_jobs))
        user_limits, binding_users = allowances("users", entries, above.user_limits)
        group_limits, binding_groups = allowances("groups", entries, above.group_limits)
        own_properties = read_properties(section, self._quota_preemption)
        properties = inherit(above.properties, own_properties)
        submit_acl, admin_acl = _read_acl(section, "submitacl"), _read_acl(section, "adminacl")
        if above.is_open and "submitacl" in section and not submit_acl.everybody:
            section.warn("submitacl", "`submitacl` keeps nobody out, as an ancestor already admits everybody")
        template = self._read_template(section, is_leaf) or above.template

        children: tuple[QueuePolicy, ...] = ()
        guaranteed_below = UNLIMITED
        if child_sections:
            is_open = above.is_open or submit_acl.everybody or admin_acl.everybody
            below = _Inherited(
                is_open, above.max & own_max, max_jobs, properties, template, binding_users, binding_groups
            )
            children, guaranteed_below = self._read_children(child_sections, path, below)
            _check_guarantees(section, guaranteed_below, guaranteed, below.max)
        queue = self.queues[path] = QueuePolicy(
            path=path,
            is_leaf=is_leaf,
            children=children,
            max=own_max,
            guaranteed=effective_guarantee(guaranteed),
            max_jobs=max_jobs,
            submit_acl=submit_acl,
            admin_acl=admin_acl,
            properties=properties,
            template=None if is_leaf else template,
            user_limits=user_limits,
            group_limits=group_limits,
        )
        if SORT_POLICY in own_properties and not self._creates_queues and not _has_leaf_sorted_alike(queue):
            section.warn("properties", f"`{SORT_POLICY}` has no effect: only leaves use it, and none inherits it")
        return queue, queue.guaranteed or guaranteed_below

    def _read_children(
        self, sections: list[Section], path: str, above: _Inherited
    ) -> tuple[tuple[QueuePolicy, ...], Limit]:
        """The children of the queue at `path`, and the sum of their guarantees."""
        children = []
        total: Counter[str] = Counter()
        for section in sections:
            section.queue = path
            name = section.text("name")
            child_path = f"{path}.{name.lower() if is_queue_name(name) else '?'}"
            if error := self._naming_error(name, child_path):
                section.error("name", error)
            child, guaranteed = self._read_queue(section, child_path, above, [])
            children.append(child)
            for resource, amount in guaranteed.items():
                total[resource] += amount
        return tuple(children), Limit(total)

    def _naming_error(self, name: str, path: str) -> str | None:
        if not name:
            return "a child queue has no name; add `name`"
        if not is_queue_name(name):
            hint = "put each level under `queues`" if "." in name else f"use {QUEUE_GRAMMAR}"
            return f"{quoted(name)} is not a queue name; {hint}"
        if path in self.queues:
            return f"two children are called `{name}`, ignoring letter case; rename one"
        if path == RECOVERY_QUEUE:
            return f"`{name}` is kept for jobs that are found running; choose another name"
        if path.count(".") == MAX_QUEUE_DEPTH + 1:
            return f"queues may be at most {MAX_QUEUE_DEPTH} levels below root; flatten the tree"
        return None

    def _is_leaf(self, section: Section, path: str, has_children: bool) -> bool:
        if section.flag("parent"):
            self.marked_parents.add(path)
        elif has_children and "parent" in section:
            section.warn("parent", "`parent: false` has no effect on a queue with children; remove it")
        return not has_children and path not in self.marked_parents

    def _read_limits(self, section: Section, path: str, own: Allowance) -> list[tuple[Section, Entry]]:
        entries = read_entries(section, own)
        if path != ROOT:
            return entries
        shared = read_entries(self._partition, own)
        if shared and entries and [entry for _, entry in shared] != [entry for _, entry in entries]:
            section.error("limits", "the partition's `limits` are root's too, and the two lists differ; keep one")
        return entries or shared

    def _read_template(self, queue: Section, is_leaf: bool) -> Template | None:
        if "childtemplate" not in queue:
            return None
        section = queue.section("childtemplate").expect(_TEMPLATE_KEYS)
        own_max, guaranteed = _read_resources(section, is_template=True)
        properties = {key: text for key, text in read_properties(section, self._quota_preemption).items() if text}
        template = Template(own_max, effective_guarantee(guaranteed), section.count("maxapplications") or 0, properties)
        if template == Template():
            return None
        if is_leaf:
            queue.warn("childtemplate", "`childtemplate` has no effect on a leaf; add `parent: true`")
        elif not self._creates_queues:
            queue.warn("childtemplate", "`childtemplate` has no effect until a placement rule has `create: true`")
        return template


def _read_resources(owner: Section, is_root: bool = False, is_template: bool = False) -> tuple[Limit, Limit]:
    """The max and the guarantee of a queue or template."""
    if "resources" not in owner:
        return UNLIMITED, UNLIMITED
    section = owner.section("resources").expect(_RESOURCE_KEYS)
    if is_root:
        for key in _RESOURCE_KEYS:
            if key in section:
                section.error(key, f"root has the size of the cluster, so it takes no `{key}`; move it to a child")
        return UNLIMITED, UNLIMITED
    own_max, guaranteed = section.amounts("max"), section.amounts("guaranteed")
    if over := excesses(guaranteed, own_max):
        # YuniKorn loads such a template, so a file in use may have one.
        report = section.warn if is_template else section.error
        report("guaranteed", f"the guarantee is above the max ({over}); lower it, or raise the max")
    if own_max and not any(own_max.values()):
        section.warn("max", "a max of only zeros forbids those types; YuniKorn would read it as no max at all")
    if guaranteed and not effective_guarantee(guaranteed):
        section.warn("guaranteed", "a guarantee of only zeros has no effect; remove it")
    for key, amounts in ("max", own_max), ("guaranteed", guaranteed):
        if 0 < amounts.get(MEMORY, 0) < _SUSPICIOUS_MEMORY:
            section.warn(key, f"`{key}` has less than a megabyte of memory; it counts bytes, so add Mi or Gi")
    return own_max, guaranteed


def _check_guarantees(section: Section, total: Limit, guaranteed: Limit, effective_max: Limit) -> None:
    for what, bound in ("guarantee", guaranteed), ("max", effective_max):
        if over := excesses(total, bound):
            section.error("resources", f"its children's guarantees add up to more than its {what} ({over}); lower them")
            return


def _has_leaf_sorted_alike(queue: QueuePolicy) -> bool:
    order = queue.properties.job_order
    inheriting = (child for child in queue.children if child.properties.job_order == order)
    return queue.is_leaf or any(map(_has_leaf_sorted_alike, inheriting))


def _read_max_jobs(section: Section, parents: int) -> int:
    max_jobs = section.count("maxapplications")
    if parents and max_jobs is not None and not 0 < max_jobs <= parents:
        section.error("maxapplications", f"its parent has `maxapplications: {parents}`, so it must set 1 to {parents}")
    return max_jobs or 0


def _read_acl(section: Section, key: str) -> Acl:
    if key not in section:
        return NOBODY
    try:
        return parse_acl(section.text(key), lambda warning: section.warn(key, f"`{key}`: {warning}"))
    except ValueError as error:
        section.error(key, f"`{key}`: {error}")
        return NOBODY

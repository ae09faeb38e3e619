"""One round of the reference scheduler: order, quotas, node choice, reservations and backfill.

A round walks all that waits, ranking again after each start. What was passed over, and what was reserved, stays so
for the round. Reservations are drawn up only when something behind their holders fits beside those so far.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import product, takewhile
from math import inf, isclose

YEAR = 365 * 24 * 3600
STALL = 3600
DAY = 24 * 3600


def plus(*uses, sign=1, start=None):
    amounts = defaultdict(int, (start or {}).items())
    for use in uses:
        for name, amount in use.items():
            amounts[name] += sign * amount
    return amounts


def minus(room, *uses):
    return plus(*uses, sign=-1, start=room)


def total(tasks):
    return plus(*(task.spec.resources for task in tasks))


def positive(amounts):
    return {name: amount for name, amount in amounts.items() if amount > 0}


def fits(need, room):
    return all(amount <= room.get(name, 0) for name, amount in need.items())


def exceeds(need, used, quota):
    return any(used.get(name, 0) + amount > quota.max.get(name, inf) for name, amount in need.items())


def is_service(task):
    return task.spec.service and task.spec.time_limit is None


@cache
def path_to_root(path):
    """From the queue up to the root."""
    return [path.rsplit(".", up)[0] for up in range(path.count(".") + 1)]


def cluster(state):
    return plus(*(node.capacity for node in state.nodes.values()))


def share(state, path, used):
    sources = [state.queues[path].policy.guaranteed, *(state.queues[p].policy.max for p in path_to_root(path))]
    sources.append(cluster(state))
    wholes = {name: next((source[name] for source in sources if name in source), None) for name in positive(used)}
    return max([used[name] / whole if whole else 1 for name, whole in wholes.items() if whole is not None], default=0)


def reserve_after(queue):
    return 200_000 if queue.policy.properties.job_order == "responsive" else 60


def deadline(task):
    if task.leaving_since is not None:
        return task.leaving_since
    return inf if task.spec.time_limit is None else task.started + task.spec.time_limit


def will_end(task):
    return not task.spec.service or deadline(task) < inf


def stalls_at(since, waiting_since, last_end):
    return max(since + STALL, last_end + max(STALL, 2 * (last_end - waiting_since)))


def kind(task):
    return task.spec.resources, task.spec.selector


class Unit:
    """A task, or the waiting members of a gang."""

    def __init__(self, tasks):
        self.tasks, self.job, self.gang = tasks, tasks[0].job, tasks[0].gang
        self.record = self.gang or tasks[0]
        self.need = total(tasks)
        self.priority = max(task.spec.priority for task in tasks)
        self.time_limit = max(inf if task.spec.time_limit is None else task.spec.time_limit for task in tasks)
        self.same = self.gang and self.gang.rules.same


@dataclass
class Reservation:
    asked: list
    start: float
    node_shares: dict
    awaited: int
    waiting_since: float
    since: float = 0

    def expiry(self):
        last_end = max(node.last_end for node in self.node_shares)
        since = max(self.since, *(node.joined for node in self.node_shares))
        return stalls_at(since, self.waiting_since, last_end) if self.start == inf else inf


@dataclass
class QuotaReservation:
    holder: Unit
    start: float
    expiry: float = inf


class Round:
    def __init__(self, state):
        self.state, self.now = state, state.now
        self.nodes = [node for _, node in sorted(state.nodes.items()) if node.known]
        self.ahead_of_all, self.passed_over, self.reserved, self.holders, self.pools = [], [], {}, set(), {}
        self.quotas_for_nodes, self.quotas_for_refused = {}, {}
        self.ahead = []
        """What ranks before the unit in hand."""
        self.recount()

    def recount(self):
        """Nothing changes between two starts, so that long these answers may be kept."""
        for name in "allocated", "free", "on", "emptied", "quotas", "charged", "policy_key":
            setattr(self, name, cache(getattr(Round, name).__get__(self)))

    def run(self):
        """Says whether anything started."""
        started, passed = False, set()
        overdue = [unit for unit in self.pending() if (unit.record, unit.record.since) == self.state.overdue]
        for unit in self.broken_gangs() + overdue:
            if not self.admitted(unit):
                self.reserve_all_quotas(unit)
            elif self.try_to_start(unit):
                started = True
            else:
                self.ahead_of_all.append(unit)
        while True:
            ranked = self.ranked("root", self.pending())
            for place, unit in enumerate(ranked):
                if unit.record in passed:
                    continue
                self.ahead, job = ranked[:place], unit.job
                takes_a_slot = not job.has_slot and any(quota.max_jobs for quota in self.quotas(job).values())
                if self.admitted(unit) and self.try_to_start(unit):
                    started = True
                    if takes_a_slot:  # `maxapplications` no longer applies to the rest of the job, which tries again.
                        passed -= {each.record for each in ranked if each.job is job}
                        self.passed_over = [each for each in self.passed_over if each.job is not job]
                    break
                passed.add(unit.record)
                self.passed_over.append(unit)
            else:
                return started

    def next_expiry(self):
        on_quotas = [*self.quotas_for_nodes.values(), *self.quotas_for_refused.values()]
        return min([each.expiry() for each in self.reserved.values()] + [e.expiry for e in on_quotas], default=inf)

    def most_overdue(self, midnight):
        def latest(unit):
            return midnight - max(DAY, reserve_after(self.state.queues[unit.job.path]))

        units = [unit for unit in self.pending() if unit.record.since <= latest(unit) and self.is_feasible(unit)]
        unit = min(units, key=lambda unit: (unit.record.since, unit.job.serial, unit.record.number), default=None)
        return unit and (unit.record, unit.record.since)

    def allocated(self):
        return [task for task in self.state.tasks() if task.node]

    # Order

    def broken_gangs(self):
        broken = [
            Unit([task for task in members if not task.node])
            for members in self.state.gangs().values()
            if {bool(task.node) for task in members} == {True, False} and all(t.leaving_since is None for t in members)
        ]
        return sorted(broken, key=lambda unit: (unit.gang.broken_since, unit.job.serial, unit.gang.number))

    def pending(self):
        gangs = self.state.gangs()
        whole = [Unit(members) for members in gangs.values() if not any(task.node for task in members)]
        return whole + [
            Unit([task])
            for task in self.state.tasks()
            if not task.node and not task.gang
            if all(member.node and member.leaving_since is None for member in gangs.get(task.follows, ()))
        ]

    def ranked(self, path, units):
        swap = not self.state.queues[path].policy.properties.by_priority
        if self.state.queues[path].policy.is_leaf:
            return self.ranked_in_leaf(path, units, swap)

        def key(child):
            used = total(task for task in self.allocated() if child in path_to_root(task.job.path))
            keys = [-self.priority(child, children[child]), share(self.state, child, used)]
            return keys[::-1] if swap else keys, min(unit.job.serial for unit in children[child]), child

        children = by_child(path, units)
        return [unit for child in sorted(children, key=key) for unit in self.ranked(child, children[child])]

    def priority(self, path, units):
        policy = self.state.queues[path].policy
        if policy.is_leaf:
            inside = max(unit.priority for unit in units)
        else:
            inside = max(self.priority(*child) for child in by_child(path, units).items())
        shown = policy.properties.priority_offset + (0 if policy.properties.priority_fence else inside)
        return max(-(2**31), min(2**31 - 1, shown))

    def ranked_in_leaf(self, path, units, swap):
        def key(unit):
            keys = [-max(other.priority for other in units if other.job is unit.job), self.policy_key(unit)]
            return keys[::-1] if swap else keys, unit.job.serial, -unit.priority, unit.record.number

        queue = self.state.queues[path]
        pasts = {unit.job.user: self.policy_key(unit) for unit in units if queue.usage.get(unit.job.user)}
        keys = sorted(pasts.values())
        self.state.met_a_near_tie |= any(map(isclose, keys, keys[1:]))
        return sorted(units, key=key)

    def policy_key(self, unit):
        job, queue = unit.job, self.state.queues[unit.job.path]
        match queue.policy.properties.job_order:
            case "fifo":
                return job.serial
            case "fair":
                return share(self.state, job.path, total(task for task in job.tasks.values() if task.node))
            case "user-fair":
                present = total(t for t in self.allocated() if (t.job.path, t.job.user) == (job.path, job.user))
                return queue.usage.get(job.user, 0) + 600 * share(self.state, job.path, present)
        if self.has_waited_to_reserve(unit):
            return 0, unit.record.since
        limit, runs = min(unit.time_limit, YEAR), queue.last_runs.get(job.user, [])[-2:]
        expected = min(sum(runs) / len(runs), limit) if runs else limit
        return 1, expected * (limit * share(self.state, "root", unit.need))

    # Quotas

    def quotas(self, job):
        """What each queue, user and group that the job is charged to may have."""
        policies = [self.state.queues[path].policy for path in path_to_root(job.path)]
        group = next((g for policy in policies for g in policy.group_limits if g in (*job.groups, "*")), None)
        found = {}
        for policy in policies:
            found[policy.path] = policy
            found[policy.path, "user", job.user] = policy.user_limits.get(job.user, policy.user_limits.get("*"))
            found[policy.path, "group", group] = policy.group_limits.get(group)

        def stage(whose):
            path, of, _ = (whose, None, None) if isinstance(whose, str) else whose
            return of is None, -path.count("."), of == "group"

        in_force = [whose for whose, quota in found.items() if quota and (quota.max or quota.max_jobs)]
        return {whose: found[whose] for whose in sorted(in_force, key=stage)}

    def charged(self, whose):
        jobs = [job for job in self.state.jobs.values() if job.has_slot and whose in self.quotas(job)]
        return jobs, total(task for job in jobs for task in job.tasks.values() if task.node)

    def is_capped(self, unit):
        quotas = self.quotas(unit.job).items()
        return not unit.job.has_slot and any(
            0 < quota.max_jobs <= len(self.charged(whose)[0]) for whose, quota in quotas
        )

    def refusing(self, unit):
        quotas = self.quotas(unit.job).items()
        return [whose for whose, quota in quotas if exceeds(unit.need, self.charged(whose)[1], quota)]

    def admitted(self, unit):
        return not self.is_capped(unit) and not self.refusing(unit)

    def tasks_in(self, whose):
        return sorted((task for task in self.allocated() if whose in self.quotas(task.job)), key=deadline)

    def reserve_quota(self, whose, unit):
        tasks = self.tasks_in(whose)
        for count, task in enumerate(tasks, 1):
            if deadline(task) < inf and not exceeds(unit.need, total(tasks[count:]), self.quotas(unit.job)[whose]):
                return QuotaReservation(unit, max(deadline(task), self.now))
        since = unit.record.since
        due = since + reserve_after(self.state.queues[unit.job.path])
        expiry = stalls_at(due, since, self.state.last_ends.get(whose, 0))
        return QuotaReservation(unit, inf, expiry) if expiry > self.now else None

    def reserve_all_quotas(self, unit):
        if not self.is_capped(unit) and self.is_feasible(unit):
            made = [each for whose in self.refusing(unit) if (each := self.reserve_quota(whose, unit))]
            for whose in self.quotas(unit.job) if made else ():
                start, expiry = max(each.start for each in made), max(each.expiry for each in made)
                self.quotas_for_nodes.setdefault(whose, QuotaReservation(unit, start, expiry))

    def is_held_by_a_quota(self, unit, ahead, was_passed_over=False):
        for whose, quota in self.quotas(unit.job).items():
            if whose not in self.quotas_for_refused:
                refused = (
                    each for each in ahead if self.has_waited_to_reserve(each) and self.refusing(each)[:1] == [whose]
                )
                holder = next((each for each in refused if not self.is_capped(each) and self.is_feasible(each)), None)
                if holder and (reservation := self.reserve_quota(whose, holder)):
                    self.quotas_for_refused[whose] = reservation
            for_refused = self.quotas_for_refused.get(whose)
            if for_refused and was_passed_over and all(each.record is not for_refused.holder.record for each in ahead):
                for_refused = None
            for reservation in self.quotas_for_nodes.get(whose), for_refused:
                if reservation and self.holds_back(reservation, whose, quota, unit):
                    self.state.seen["held by a quota"] += 1
                    return True
        return False

    def holds_back(self, reservation, whose, quota, unit):
        holder, tasks = reservation.holder, self.tasks_in(whose)
        if unit.record is holder.record or self.now + unit.time_limit <= reservation.start < inf:
            return False
        both_need_slots = unit.job is not holder.job and not unit.job.has_slot and not holder.job.has_slot
        if both_need_slots and 0 < quota.max_jobs < len(self.charged(whose)[0]) + 2:
            return True
        if reservation.start < inf:
            staying = [task for task in tasks if deadline(task) > reservation.start]
        else:
            services = total(task for task in tasks if is_service(task))
            staying = [
                t for t in tasks if not (will_end(t) and exceeds(holder.need, plus(services, t.spec.resources), quota))
            ]
        shared = {name: amount for name, amount in unit.need.items() if name in holder.need}
        return exceeds(shared, plus(total(staying), holder.need), quota)

    # Nodes

    def on(self, node):
        return sorted(
            (task for task in self.allocated() if task.node is node), key=lambda t: (deadline(t), t.allocation_serial)
        )

    def emptied(self, node):
        return minus(node.capacity, *(use.resources for use in self.state.foreign.values() if use.node == node.id))

    def free(self, node):
        return minus(self.emptied(node), total(self.on(node)))

    def suits(self, task, node):
        return node.schedulable and all(node.labels.get(k) in v for k, v in (task.spec.selector or {}).items())

    def load(self, node, free):
        weights = self.state.policy.node_weights or {"memory": 1, "vcore": 1}
        weights = {name: weight for name, weight in sorted(weights.items()) if name in node.capacity}
        loads = [(node.capacity[name] - free[name]) / node.capacity[name] * weights[name] for name in weights]
        return sum(loads) / (sum(weights.values()) or 1) * (1 if self.state.policy.node_order == "fair" else -1)

    def largest_first(self, unit):
        kinds, whole = [kind(task) for task in unit.tasks], cluster(self.state)

        def size(task):
            parts = [amount / whole[name] if whole[name] else inf for name, amount in task.spec.resources.items()]
            return sorted(parts, reverse=True), -kinds.index(kind(task))

        return sorted(unit.tasks, key=size, reverse=True)

    def domains(self, unit, label):
        """The nodes by their value of the label; for a gang that partly runs, only the value that it has."""
        values = {node.labels[label] for node in self.nodes if label in node.labels}
        placed = [task.node for task in self.state.gangs()[unit.gang] if task.node]
        if placed and label in placed[0].labels:
            values &= {placed[0].labels[label]}
        return [[node for node in self.nodes if node.labels.get(label) == value] for value in sorted(values)]

    def plan(self, unit, room):
        def copies(nodes):
            usable = [positive(room[n]) for n in nodes if any(fits(t.spec.resources, room[n]) for t in unit.tasks)]
            return min(plus(*usable)[name] / amount for name, amount in unit.need.items())

        label = unit.gang and (unit.same or unit.gang.rules.prefer_same)
        choices = sorted(self.domains(unit, label), key=copies) if label else []
        for nodes in choices if unit.same else [*choices, self.nodes]:
            if plan := self.plan_on(unit, nodes, room):
                self.state.met_a_near_tie |= bool(label) and nodes is self.nodes  # Any fewest domains would do.
                return plan
            self.state.met_a_near_tie |= len(unit.tasks) > 1 and self.could_be_packed(unit, nodes, room)
        return None

    def plan_on(self, unit, nodes, room):
        plan, room, free = {}, dict(room), {node: self.free(node) for node in nodes}
        for task in self.largest_first(unit):
            usable = [node for node in nodes if fits(task.spec.resources, room[node]) and self.suits(task, node)]
            if not usable:
                return None
            plan[task] = node = min(usable, key=lambda node: (self.load(node, free[node]), node.id))
            room[node], free[node] = minus(room[node], task.spec.resources), minus(free[node], task.spec.resources)
        return plan

    def could_be_packed(self, unit, nodes, room):
        options = [[n for n in nodes if self.suits(t, n) and fits(t.spec.resources, room[n])] for t in unit.tasks]
        return any(
            all(fits(total(t for t, on in zip(unit.tasks, choice, strict=True) if on is n), room[n]) for n in choice)
            for choice in product(*options)
        )

    def try_to_start(self, unit):
        def room():
            return {node: minus(self.free(node), self.withheld(node, unit)) for node in self.nodes}

        plan = self.plan(unit, room())
        if plan and not self.is_held_by_a_quota(unit, self.ahead):
            self.make_reservations()
            if any(node in self.reserved for node in plan.values()):
                plan = self.plan(unit, room())
                self.state.seen["held back"] += not plan
        if plan and self.is_held_by_a_quota(unit, self.ahead):
            return False
        for task in unit.tasks if plan else ():
            self.state.start(task, plan[task])
            self.recount()
        for whose in self.quotas(unit.job) if plan else ():
            self.quotas_for_refused.pop(whose, None)
        return bool(plan)

    # Reservations

    def has_waited_to_reserve(self, unit):
        return self.now >= unit.record.since + reserve_after(self.state.queues[unit.job.path])

    def with_only_services(self, node):
        return minus(self.emptied(node), total(task for task in self.on(node) if not will_end(task)))

    def pool(self, unit):
        def could_use(task, node):
            return self.suits(task, node) and all(name in node.capacity for name in task.spec.resources)

        return {node for node in self.nodes if any(could_use(task, node) for task in unit.tasks)}

    def is_feasible(self, unit):
        for whose, quota in self.quotas(unit.job).items():
            if exceeds(unit.need, total(filter(is_service, self.tasks_in(whose))), quota):
                return False
        room = {node: self.with_only_services(node) for node in self.nodes}
        domains = self.domains(unit, unit.same) if unit.same else [self.nodes]
        return any(self.could_be_packed(unit, nodes, room) for nodes in domains)

    def withheld(self, node, unit):
        """What the holder will need of a node, beyond that of the tasks that it waits for."""
        reservation = self.reserved.get(node)
        if reservation is None or self.now + unit.time_limit <= reservation.start < inf:
            return {}
        node_share = reservation.node_shares[node]
        if reservation.start < inf:
            awaited = [task for task in self.on(node) if deadline(task) <= reservation.start]
        else:
            room = self.with_only_services(node)
            awaited = [t for t in self.on(node) if will_end(t) and not fits(node_share, minus(room, t.spec.resources))]
        return positive(minus(node_share, total(awaited)))

    def make_reservations(self):
        for unit in self.ahead_of_all:
            if not self.is_exhausted(unit):
                self.hold_nodes(unit)
        for unit in self.passed_over:
            pools = self.pools.setdefault(unit.job.path, [])
            may_reserve = self.has_waited_to_reserve(unit) and self.admitted(unit) and not self.is_exhausted(unit)
            may_reserve = may_reserve and all(map(self.pool(unit).isdisjoint, pools))
            ahead = list(takewhile(lambda other: other.record is not unit.record, self.ahead))  # noqa: B023
            if (
                may_reserve
                and not self.is_held_by_a_quota(unit, ahead, was_passed_over=True)
                and self.is_feasible(unit)
            ):
                self.state.seen["another pool"] += bool(pools)
                pools.append(self.pool(unit))
                if unit.record not in self.holders:
                    self.hold_nodes(unit)
        self.ahead_of_all, self.passed_over = [], []

    def is_exhausted(self, unit):
        return 0 < len(self.pool(unit) & self.reserved.keys()) >= len(self.pool(unit)) / 10

    def hold_nodes(self, unit):
        unit.record.reservation = reservation = self.reserve(unit)
        if reservation:
            self.holders.add(unit.record)
            self.reserved |= dict.fromkeys(reservation.node_shares, reservation)
            for whose in self.quotas(unit.job):
                self.quotas_for_nodes.setdefault(whose, QuotaReservation(unit, reservation.start))

    def reserve(self, unit):
        before = unit.record.reservation
        if before and before.asked != [kind(task) for task in unit.tasks]:
            before = None
        due = unit.record.since + reserve_after(self.state.queues[unit.job.path])
        since = self.now if before else min(self.now, due)
        while reservation := self.earliest(unit, before.node_shares if before else {}):
            reservation.since = (
                before.since if before and before.node_shares.keys() == reservation.node_shares.keys() else since
            )
            since, before = reservation.expiry(), None
            self.state.seen["known start" if since == inf else "unknown start" if since > self.now else "stalled"] += 1
            if since > self.now:
                return reservation
            for node in reservation.node_shares:
                node.stalled = True
        return None

    def earliest(self, unit, held):
        domains = self.domains(unit, unit.same) if unit.same else [self.nodes]
        domains = [[node for node in nodes if node not in self.reserved and not node.stalled] for nodes in domains]
        kept = [[node for node in nodes if node in held] for nodes in domains]
        plans = [self.earliest_on(unit, nodes, held) for nodes in (*kept, *domains)]
        return min(
            filter(None, plans), key=lambda p: (p.start, not p.node_shares.keys() <= set(held), p.awaited), default=None
        )

    def earliest_on(self, unit, nodes, held):
        start, node_shares, awaited = self.now, {}, {}
        for task in self.largest_first(unit):
            availabilities = {
                n: self.availability(task, n, node_shares.get(n, {})) for n in nodes if self.suits(task, n)
            }
            offers = [(seen[0], n not in held, seen[1], n.id, n) for n, seen in availabilities.items() if seen]
            if not offers:
                self.state.met_a_near_tie |= kind(task) != kind(self.largest_first(unit)[0])
                return None
            ready, _, count, _, node = min(offers)
            awaited[node] = count
            start, node_shares[node] = max(start, ready), plus(node_shares.get(node, {}), task.spec.resources)
        return Reservation(
            [kind(task) for task in unit.tasks], start, node_shares, sum(awaited.values()), unit.record.since
        )

    def availability(self, task, node, node_share):
        """When the node has room for the task beside `node_share`, and how many tasks must end first."""
        need, room, awaited = task.spec.resources, minus(self.free(node), node_share), []
        for other in filter(will_end, self.on(node)):
            if any(room[name] < amount and name in other.spec.resources for name, amount in need.items()):
                awaited.append(other)
                room = plus(room, other.spec.resources)
        return (max([self.now, *map(deadline, awaited)]), len(awaited)) if fits(need, room) else None


def by_child(path, units):
    children = {}
    for unit in units:
        children.setdefault(path_to_root(unit.job.path)[-path.count(".") - 2], []).append(unit)
    return children

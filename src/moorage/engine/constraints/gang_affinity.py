"""What the affinity between a gang's members means for planning it, which goes one member at a time."""

from collections.abc import Callable, Iterable

from moorage.model.constraints import Constraints, Identity, Peers

Affinity = tuple[Peers, ...]


def shared_label(members: Iterable[Constraints | None]) -> str | None:
    """A node label that ties members together. The first member's value binds the rest, so each is tried."""
    return next(
        (affinity[0].topology_key for affinity, satisfied_by in _satisfied_by(members).items() if satisfied_by), None
    )


def turns(members: Iterable[Constraints | None]) -> Callable[[Constraints | None], int]:
    """A sort key under which no member comes before those that it must join."""
    satisfied_by = _satisfied_by(members)
    depths = {}
    for affinity in satisfied_by:
        reached = [affinity]
        for each in reached:
            reached += [other for other in satisfied_by.get(each, ()) if other not in reached]
        depths[affinity] = len(reached)

    def turn(member: Constraints | None) -> int:
        if not member or not member.affinity:
            return 0
        # Among equals, one that can be the first of its group goes ahead of one that only follows.
        return 2 * depths[member.affinity] - _includes(member.affinity, member.identity)

    return turn


def _satisfied_by(members: Iterable[Constraints | None]) -> dict[Affinity, set[Affinity]]:
    """For each affinity among the members, the affinities of the members that satisfy it."""
    kinds = dict.fromkeys((member.affinity, member.identity) for member in members if member)
    wanted = dict.fromkeys(affinity for affinity, _ in kinds if affinity)
    return {each: {affinity for affinity, identity in kinds if _includes(each, identity)} for each in wanted}


def _includes(affinity: Affinity, identity: Identity) -> bool:
    return all(peers.include(identity) for peers in affinity)

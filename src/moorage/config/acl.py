"""Access lists, written `user1,user2 group1,group2`."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from moorage.config.names import ANYONE, name_error
from moorage.model.errors import quoted


class Acl(Struct, frozen=True):
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    everybody: bool = False

    def admits(self, user: str, groups: Iterable[str]) -> bool:
        return self.everybody or user in self.users or not self.groups.isdisjoint(groups)


NOBODY = Acl()
EVERYBODY = Acl(everybody=True)


def parse_acl(text: str, warn: Callable[[str], None]) -> Acl:
    """Read an access list, dropping each malformed name with a warning. Raises ValueError with a hint at the fix."""
    lists = text.split()
    if text[:1].isspace():
        lists.insert(0, "")
    if len(lists) > 2:
        raise ValueError(
            f"{quoted(text)} has more than two fields; write `user1,user2 group1,group2`, with no space after a comma"
        )
    if ANYONE in lists:
        return EVERYBODY
    users, groups = [*lists, "", ""][:2]
    if groups and users.endswith(","):
        warn(f"the space makes {quoted(groups)} a list of groups; remove it if these are users")
    return Acl(_names("users", users, warn), _names("groups", groups, warn))


def _names(kind: str, text: str, warn: Callable[[str], None]) -> frozenset[str]:
    names = set()
    for name in filter(None, text.split(",")):
        if name == ANYONE:
            warn("`*` beside other names is ignored; write it alone to admit everybody")
        elif error := name_error(kind, name):
            warn(f"{error}, so it is ignored")
        else:
            names.add(name)
    return frozenset(names)

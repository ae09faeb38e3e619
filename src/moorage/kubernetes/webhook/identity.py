"""Who may write what in the `user.info` annotation.

Anybody may write their own identity, and only trusted requesters another's. A pod's identity never changes. The chart's
`moorage-identity` sends here every write that is not plainly allowed, and refuses it if we do not answer.
"""

import msgspec

from moorage.kubernetes.api.objects import Metadata, Pod
from moorage.kubernetes.context.labels import USER_INFO
from moorage.kubernetes.sync.users import claimed_user
from moorage.kubernetes.webhook.review import Request, Requester
from moorage.kubernetes.webhook.rules import Rules
from moorage.model.errors import MoorageError


def user_info_of(requester: Requester) -> str:
    """The chart builds the same text in CEL, so that the API server can recognise it without us."""
    return msgspec.json.encode({"user": requester.username, "groups": requester.groups}).decode()


def identities(request: Request) -> tuple[str | None, str | None]:
    """The annotation before and after."""
    old, new = map(request.template_in, (request.old_object, request.object))
    return (
        old.metadata.annotations.get(USER_INFO) if old else None,
        new.metadata.annotations.get(USER_INFO) if new else None,
    )


def check_identity(request: Request, rules: Rules) -> None:
    """Raises MoorageError with the reason for a refusal."""
    old, new = identities(request)
    kind, requester = request.kind.kind, request.user_info
    if new == old:
        return
    if kind == "Binding" or (kind == "Pod" and request.old_object):
        raise MoorageError(f"the annotation {USER_INFO} of an existing pod cannot be added, changed or removed")
    # The texts are compared, not their meanings: two readers may disagree about a repeated or misspelt key.
    if not new or new == user_info_of(requester) or rules.bypass_auth:
        return
    if not rules.may_set_other_users(requester):
        raise MoorageError(
            f"{requester.username} may not set the annotation {USER_INFO}. Leave it out and it is filled in, or ask an "
            "administrator for a place in admissionController.accessControl.externalUsers"
        )
    claimed_user(Pod(Metadata(annotations={USER_INFO: new})))  # Refuses what the scheduler could not read.

"""Groups from an LDAP directory, set up as YuniKorn's is: a mounted Secret with one file for each setting."""

import os
import re
import ssl
from pathlib import Path
from typing import Annotated

import ldap3
import msgspec
from ldap3.core.exceptions import LDAPException
from ldap3.utils.conv import escape_filter_chars
from msgspec import Meta, Struct, field

from moorage.model.errors import MoorageError

SETTINGS_DIRECTORY = "/run/secrets/ldap"
TIMEOUT_SECONDS = 5

Text = Annotated[str, Meta(min_length=1)]


class Directory(Struct, frozen=True, kw_only=True, rename="pascal"):
    host: Text
    port: Annotated[int, Meta(ge=1, le=65535)]
    base: Text = field(name="BaseDN")
    filter: Annotated[str, Meta(pattern="%s")]
    group_attr: Text = "memberOf"
    bind_user: Text
    bind_password: Text
    use_tls: bool = field(name="SSL")
    """This setting has no default: without TLS the password travels in the clear, and that must be a choice."""
    insecure: bool = False

    def __repr__(self) -> str:
        """Leaves out the password, so that it never reaches a log."""
        return f"Directory({self.host}:{self.port})"

    def groups(self, user: str) -> tuple[str, ...]:
        """A group named like the user, as in YuniKorn, and then those that the user's entry lists."""
        try:
            listed = self._search(self.filter.replace("%s", escape_filter_chars(user)))
        except (LDAPException, OSError) as error:
            raise MoorageError(f"LDAP server {self.host}:{self.port}: {error}") from None
        return tuple(dict.fromkeys([user, *map(_common_name, listed)]))

    def _search(self, query: str) -> list[str]:
        tls = ldap3.Tls(validate=ssl.CERT_NONE if self.insecure else ssl.CERT_REQUIRED, sni=self.host)
        server = ldap3.Server(
            self.host, self.port, self.use_tls, get_info=ldap3.NONE, tls=tls, connect_timeout=TIMEOUT_SECONDS
        )
        # Following a referral would hand the password to whichever server it names.
        connection = ldap3.Connection(
            server,
            self.bind_user,
            self.bind_password,
            auto_referrals=False,
            raise_exceptions=True,
            receive_timeout=TIMEOUT_SECONDS,
        )
        with connection:
            connection.search(self.base, query, dereference_aliases=ldap3.DEREF_NEVER, attributes=[self.group_attr])
            # A referral, or a search cut short by the server's limits, raises nothing and may list nothing.
            if connection.result["result"]:
                raise LDAPException(f"the search ended with {connection.result['description']}")
            entries = [entry for entry in connection.response or () if entry["type"] == "searchResEntry"]
        return [value for entry in entries for value in entry["attributes"].get(self.group_attr, [])]


def read_directory() -> Directory:
    directory = Path(os.environ.get("MOORAGE_LDAP_DIR", SETTINGS_DIRECTORY))
    try:
        files = [directory / setting.encode_name for setting in msgspec.structs.fields(Directory)]
        settings = {file.name: file.read_text("utf-8-sig").strip() for file in files if file.exists()}
        return msgspec.convert(settings, Directory, strict=False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise MoorageError(f"the LDAP settings in {directory}, one file each, cannot be used: {error}") from None


def _common_name(group: str) -> str:
    """`ops`, from `cn=ops,ou=groups,dc=example,dc=org` or from `ops`."""
    first = re.match(r"[\w.-]+ *=((?:\\.|[^,+])*)", group)
    return first[1].strip() if first else group

import getpass
import socket
import subprocess
from contextlib import closing, suppress

import pytest

from moorage.config.resolvers import OUTAGE_USERS, GroupResolver, GroupsUnknown, resolver_for
from moorage.model.errors import MoorageError
from tests.config.support.slapd import Slapd


def test_by_default_a_user_has_one_group_of_the_same_name():
    assert resolver_for("").groups("user1") == ("user1",)


def test_the_os_resolver_agrees_with_id():
    user = getpass.getuser()
    assert resolver_for("os").groups(user) == tuple(subprocess.check_output(["id", "-Gn", user], text=True).split())


@pytest.mark.parametrize("user", ["no-such-user", "nul\0"])
def test_an_unknown_user_has_no_groups(user):
    assert resolver_for("os").groups(user) == ()


@pytest.mark.parametrize(("user", "asked_at"), [("known", [0, 300]), ("unknown", [0, 30, 299])])
def test_hits_are_kept_for_300_seconds_and_failures_for_30(user, asked_at):
    clock, asked = [], []

    def look_up(name):
        asked.append(clock[-1])
        if name == "unknown":
            raise MoorageError("no such user")
        return ("staff",)

    resolver = GroupResolver(look_up, clock=lambda: clock[-1])
    for now in (0, 29, 30, 299, 300):
        clock.append(now)
        with suppress(GroupsUnknown):
            resolver.groups(user)
    assert asked == asked_at


def test_known_groups_outlast_an_outage_for_a_day():
    clock = [0]

    def look_up(name):
        if clock[-1]:
            raise MoorageError("no answer")
        return ("staff",)

    resolver = GroupResolver(look_up, clock=lambda: clock[-1])
    answers = [clock.append(now) or resolver.groups("user1") for now in (0, 400, 80_000)]
    assert answers == [("staff",)] * 3
    clock.append(90_000)
    assert "no answer" in failure_of(resolver)


@pytest.mark.parametrize(("failing", "asked"), [(OUTAGE_USERS - 1, True), (OUTAGE_USERS, False)])
def test_only_the_failures_of_many_users_count_as_an_outage(failing, asked):
    clock, heard = [0], []

    def look_up(name):
        heard.append(name)
        if name != "user1":
            raise MoorageError("no answer")
        return ("staff",)

    resolver = GroupResolver(look_up, clock=lambda: clock[-1])
    for name in [*map(str, range(failing)), "user1"]:
        with suppress(GroupsUnknown):
            resolver.groups(name)
    assert ("user1" in heard) == asked
    clock.append(30)
    assert resolver.groups("user1") == ("staff",)


@pytest.fixture(scope="module")
def slapd(tmp_path_factory):
    with closing(Slapd(tmp_path_factory.mktemp("slapd"))) as server:
        yield server.start()


@pytest.fixture
def ldap(slapd, tmp_path, monkeypatch):
    def resolver(**changes):
        monkeypatch.setenv("MOORAGE_LDAP_DIR", slapd.write_settings(tmp_path, **changes))
        return resolver_for("ldap")

    return resolver


def failure_of(resolver):
    with pytest.raises(GroupsUnknown, match="the groups of `user1` cannot be looked up") as raised:
        resolver.groups("user1")
    return str(raised.value)


GROUPS = ("user1", "ops", "dev", r"a\, b")


def test_ldap_gives_the_groups_on_a_users_entry(ldap):
    assert ldap().groups("user1") == GROUPS
    assert ldap().groups("stranger") == ("stranger",)
    assert ldap(GroupAttr="ou").groups("user1") == ("user1", "plain")


@pytest.mark.parametrize("user", ["*", "user*", "user1)(uid=*", "user\\31"])
def test_a_user_name_stays_text_in_the_ldap_filter(ldap, user):
    assert ldap().groups(user) == (user,)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"BindPassword": "wrong-password"}, "invalidCredentials"),
        ({"BaseDN": "dc=missing,dc=example,dc=org"}, "noSuchObject"),
        ({"BaseDN": "dc=elsewhere"}, "referral"),
        ({"Filter": "((uid=%s"}, "filter"),
    ],
)
def test_a_failed_look_up_is_an_error_and_is_logged(ldap, caplog, changes, cause):
    assert cause in failure_of(ldap(**changes))
    assert cause in caplog.text
    assert "-password" not in caplog.text


def test_a_server_that_never_answers_is_given_up_on(ldap, monkeypatch):
    monkeypatch.setattr("moorage.config.ldap.TIMEOUT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timed out" in failure_of(ldap(Port=silent.getsockname()[1]))


def test_tls_checks_the_certificate_and_its_name_unless_told_not_to(ldap, slapd, monkeypatch):
    port, certificate = slapd.secure_port, slapd.certificate
    assert "certificate" in failure_of(ldap(Host="localhost", Port=port, SSL="true"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert ldap(Host="localhost", Port=port, SSL="true").groups("user1") == GROUPS
    assert "match" in failure_of(ldap(Port=port, SSL="true"))
    assert ldap(Port=port, SSL="True", Insecure="true").groups("user1") == GROUPS


@pytest.mark.parametrize(
    "changes", [{"BindPassword": None}, {"SSL": None}, {"Port": "many"}, {"Filter": "(uid=user1)"}]
)
def test_bad_ldap_settings_are_named(ldap, changes):
    with pytest.raises(MoorageError, match=next(iter(changes))):
        ldap(**changes)

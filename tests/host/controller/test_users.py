"""Real user ids, real peer credentials. The accounts exist only in a mount namespace that the server runs in."""

import os
import pickle
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from moorage.host.api import protocol
from moorage.host.client.client import Client, enqueue_call
from moorage.host.client.connection import Connection
from moorage.model.errors import MoorageError
from moorage.server.api.client import Remote
from tests.config.support.slapd import Slapd
from tests.host.support.queues import LIMITED
from tests.host.support.server import Mounts, Server, can_unshare, shell
from tests.support import MOORAGE, eventually, require

U, V, ADMIN, UNLISTED, OPERATORS = range(61_001, 61_006)
PASSWD = "root:x:0:0::/:\n" + "".join(
    f"{n}:x:{i}:{i}::/:\n" for n, i in (("user-u", U), ("user-v", V), ("admin", ADMIN))
)
GROUP = f"root:x:0:\nlab:x:{UNLISTED + 10}:user-u\noperators:x:{OPERATORS}:admin\n"

WITH_ADMINS = """
partitions:
  - name: default
    queues:
      - name: root
        queues:
          - {name: default, submitacl: "*", adminacl: " operators"}
          - {name: lab, submitacl: " lab"}
"""


def as_user(uid, act):
    """The interpreter may lie where others cannot read it, so this forks and does not start a new one."""
    readable, writable = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
            try:
                result = act()
            except Exception as error:
                result = error
            os.write(writable, pickle.dumps(result))
        finally:
            os._exit(0)
    os.close(writable)
    with os.fdopen(readable, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    if isinstance(result, Exception):
        raise result
    return result


@pytest.fixture
def shared():
    """A server for root to start, in a folder that everybody can reach."""
    require(can_unshare("--mount"), "root with mount namespaces")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    (folder / "passwd").write_text(PASSWD)
    (folder / "group").write_text(GROUP)
    binds = [f"mount --bind {folder / name} /etc/{name}" for name in ("passwd", "group")]
    with Mounts(*binds, "mount -t tmpfs tmpfs /run") as mounts, closing(Server(folder)) as server:
        server.prefix = mounts.prefix
        yield server
    shutil.rmtree(folder)


def submit_as(uid, server, line, **options):
    return as_user(uid, lambda: server.submit(line, **options))


def test_a_job_has_its_owners_rights_and_no_more(shared):
    shared.start(config=WITH_ADMINS)
    job = submit_as(U, shared, "id -u; id -G; kill -0 $PPID 2> /dev/null || echo guarded >> /dev/stdout", queue="lab")
    assert shared.output(job) == f"{U}\n{U} {UNLISTED + 10}\nguarded\n"
    assert (shared.job(job).user, shared.job(job).queue) == ("user-u", "root.lab")
    assert shared.job(submit_as(V, shared, "true", queue="lab")).queue == "root.default"
    assert shared.output(submit_as(UNLISTED, shared, "id -u")) == f"{UNLISTED}\n"

    # The client's own checks are made with root's rights here, so only the server stands in the way.
    (closed := shared.folder / "closed").mkdir(mode=0o700)
    shutil.copy("/bin/true", closed)
    for call in (enqueue_call(["true"], {"folder": closed}), enqueue_call([closed / "true"], {"folder": "/"})):
        job = as_user(U, lambda call=call: shared.client.enqueue(call).id)
        assert "Permission denied" in shared.client.wait(job).reason
    for secret in ("jobs.sqlite", "jobs.sqlite-wal", f"logs/{job}-0.log"):
        with pytest.raises(PermissionError):
            as_user(V, (shared.state / secret).read_bytes)


def test_only_the_owner_root_and_administrators_control_a_job(shared):
    client = shared.start(cpus=4, config=WITH_ADMINS).client
    jobs = [submit_as(U, shared, "echo private; sleep 600", env={"KEY": "secret"}) for _ in range(3)]
    for act in (client.cancel, shared.log):
        with pytest.raises(MoorageError, match="is not yours"):
            as_user(V, lambda act=act: act(jobs[0]))
    assert as_user(V, lambda: client.job(jobs[0])).command is None
    for uid, job in zip((U, ADMIN, 0), jobs, strict=True):
        assert as_user(uid, lambda job=job: eventually(lambda: shared.log(job))) == "private\n"
        assert as_user(uid, lambda job=job: client.job(job)).command.environment == (
            {} if uid == ADMIN else {b"KEY": b"secret", b"PWD": bytes(shared.folder)}
        )
        as_user(uid, lambda job=job: client.cancel(job))
        assert client.wait(job).state == "cancelled"

    with pytest.raises(MoorageError, match=r"only an administrator of root\.default"):
        submit_as(U, shared, "true", priority=1)
    for uid, priority in ((U, -1), (ADMIN, 1)):
        assert client.wait(submit_as(uid, shared, "true", priority=priority)).state == "completed"


def test_while_the_directory_is_down_no_job_is_taken_without_its_groups_and_owners_keep_control(shared, tmp_path):
    config = WITH_ADMINS.replace("    queues:", "    usergroupresolver: {type: ldap}\n    queues:", 1)
    with closing(Slapd(tmp_path)) as slapd:
        shared.env["MOORAGE_LDAP_DIR"] = slapd.write_settings(tmp_path)
        slapd.start()
        client = shared.start(cpus=4, config=config.replace(" lab", " ops")).client
        mine, other = (submit_as(U, shared, "echo private; sleep 600") for _ in range(2))
        with shared.spawn("run", "--queue", "ops", "cat", stdin=subprocess.PIPE) as attached:
            eventually(lambda: len(client.jobs(state="running").jobs) == 3)
            assert shared.job(other + 1).queue == "root.ops"
            slapd.close()
            assert client.wait(submit_as(U, shared, "true")).state == "completed"
            shared.restart()
            with pytest.raises(MoorageError, match=r"`user-u` cannot be looked up: LDAP.*try again in 30 s"):
                submit_as(U, shared, "true")
        assert attached.returncode == 0
    assert len(client.jobs().jobs) == 4
    assert as_user(V, lambda: client.job(mine)).command is None
    with pytest.raises(MoorageError, match="try again"):
        as_user(V, lambda: client.cancel(mine))
    assert as_user(U, lambda: eventually(lambda: shared.log(mine))) == "private\n"
    as_user(U, lambda: client.cancel(mine))
    client.cancel(other)
    assert [client.wait(job).reason for job in (mine, other)] == [
        f"{n} asked for it to stop" for n in ("user-u", "root")
    ]


def test_an_account_that_the_machine_cannot_find_for_now_escapes_no_limit(shared):
    shared.start()
    submit_as(U, shared, "true")
    (shared.folder / "passwd").write_text(PASSWD.replace(f"user-u:x:{U}", "other:x:1"))
    with pytest.raises(MoorageError, match=f"account of user id {U}.*try again"):
        submit_as(U, shared, "true")
    (shared.folder / "passwd").write_text(PASSWD)
    assert shared.job(submit_as(U, shared, "true")).user == "user-u"


def test_many_large_logs_stop_neither_the_jobs_nor_the_logs_of_others(shared):
    shared.state.mkdir()
    subprocess.run([*shared.prefix, "mount", "-t", "tmpfs", "-o", "size=128m,mode=755", "x", shared.state], check=True)
    disk = Path(f"/proc/{shared.prefix[-1]}/root{shared.state}")
    shared.client = Client(disk, start_server=False)
    flood = shared.start(cpus=4).submit("head -c 20M /dev/zero", count=20)
    assert "because the state's disk is low on space" in shared.client.wait(flood).reason
    shared.restart()
    assert "left out from here on" in shared.output(shared.submit("echo more"))
    assert shutil.disk_usage(disk).free > 16 << 20

    # Only root can reach the namespace's disk from outside, so the other user is given its folder already open.
    folder = os.open(disk, os.O_PATH)
    other = Client(f"/proc/self/fd/{folder}", start_server=False)
    small, large = (
        as_user(V, lambda line=line: other.submit(shell(line), folder="/").id)
        for line in ("echo mine", "sleep 0.1; head -c 200M /dev/zero")
    )
    os.close(folder)
    assert shared.output(small) == "mine\n"
    assert (shared.client.wait(large).state, len(shared.log(large)) > 5 << 20) == ("completed", True)
    assert shutil.disk_usage(disk).free > 6 << 20
    assert shared.client.wait(shared.submit("true")).state == "completed"


def test_a_newcomer_gets_the_next_gpu_even_after_a_restart_and_cannot_stop_the_service(shared):
    """Eight GPUs. One user queues a hundred jobs, and then another queues one."""
    client = shared.start(cpus=16, gpus=8).client
    many = as_user(U, lambda: [shared.submit("sleep 600", gpus=1) for _ in range(100)])
    one = submit_as(V, shared, "id -u", gpus=1)
    client.cancel(many[0])
    assert shared.output(one) == f"{V}\n"
    assert shared.job(one).started < eventually(lambda: shared.job(many[8]).started)

    # With nothing running, only remembered usage can put the second user's later job first.
    blocker = shared.hold("gate", gpus=8, priority=1)
    for job in reversed(many):
        client.cancel(job)
    shared.until(blocker, "running")
    heavy, light = (submit_as(uid, shared, "true", gpus=8) for uid in (U, ADMIN))
    shared.stop()
    shared.start().open("gate")
    assert client.wait(light).started < client.wait(heavy).started

    def ask_to_step_down():
        with Connection(shared.state, start_server=False) as connection:
            connection.send(protocol.Shutdown())
            connection.receive(protocol.ServerInfo)

    with pytest.raises(MoorageError):
        as_user(U, ask_to_step_down)
    assert client.server_info().pid == shared.process.pid


def test_clients_find_roots_server_with_no_setting(shared):
    del shared.env["MOORAGE_STATE_DIR"]
    shared.env["XDG_STATE_HOME"] = str(shared.folder / "roots")
    shared.start()
    elsewhere = shared.env | {"XDG_STATE_HOME": str(shared.folder / "others")}
    run = subprocess.run(
        [*shared.prefix, *MOORAGE, "run", "printenv", "MOORAGE_JOB_ID"], env=elsewhere, capture_output=True
    )
    assert run.stdout == b"1\n"
    assert [job.id for job in Client(shared.folder / "roots/moorage", start_server=False).jobs().jobs] == [1]
    assert shared.stop() == 0
    assert subprocess.run([*shared.prefix, *shell("test -e /run/moorage")]).returncode == 1


def test_an_ordinary_users_server_serves_only_that_user(shared):
    require(can_unshare("--user"), "user namespaces")
    # In there the server is user U without any privilege, and this test is that user to it.
    shared.prefix = [*shared.prefix, "unshare", f"--map-user={U}", f"--map-group={U}"]
    assert shared.start().output(shared.submit("id -un")) == "user-u\n"
    for mode in (0o600, 0o666):
        (shared.state / "socket").chmod(mode)
        with pytest.raises(MoorageError, match="serves only the user who runs it"):
            as_user(V, shared.client.jobs)
    assert Remote(shared.url).jobs().total == 1
    with pytest.raises(MoorageError, match="only to the user who runs it"):
        as_user(V, Remote(shared.url).jobs)


def test_files_scripts_and_the_command_at_the_end_have_the_owners_rights(shared):
    (open_to_all := shared.folder / "open").mkdir()
    open_to_all.chmod(0o777)
    (roots := shared.folder / "roots").write_text("kept")
    (open_to_all / "link").symlink_to(roots)
    client = shared.start().client
    options = {"script": b"id -u", "folder": open_to_all, "on_end": "id -u > ended"}
    own, linked = (as_user(U, lambda name=name: client.submit(output=name, **options).id) for name in ("out", "link"))
    assert (shared.output(own), (open_to_all / "out").stat().st_uid) == (f"{U}\n", U)
    assert client.wait(linked).reason == "cannot write the file of --output: Permission denied"
    assert roots.read_text() == "kept"
    eventually(lambda: (open_to_all / "ended").exists() and (open_to_all / "ended").read_text() == f"{U}\n")


def test_owners_stay_within_what_the_queue_and_its_administrators_allow(shared):
    client = shared.start(cpus=2, config=LIMITED).client
    job, others = (submit_as(uid, shared, "true", hold=True) for uid in (U, V))
    as_user(ADMIN, lambda: client.hold(job))
    as_user(U, lambda: client.hold(job))
    refusals = [
        (U, lambda: client.update(job, time="3h"), "allows at most 2 h"),
        (U, lambda: client.update(job, queue="short"), "allows at most 10 min"),
        (U, lambda: client.update(job, priority=1), "only an administrator"),
        (U, lambda: client.release(job), "admin has held job"),
        (U, client.drain, "only root and the administrators"),
        (U, client.resume, "only root and the administrators"),
        *((V, lambda act=act: act(job), "is not yours") for act in (client.hold, client.release, client.requeue)),
        (V, lambda: client.signal(job, "KILL"), "is not yours"),
        (V, lambda: client.update(job, time=1), "is not yours"),
    ]
    for uid, act, message in refusals:
        with pytest.raises(MoorageError, match=message):
            as_user(uid, act)
    as_user(ADMIN, lambda: (client.update(job, time="9h", priority=5), client.drain(), client.resume()))
    request = as_user(U, lambda: client.update(job, time="8h", priority=4)).request
    assert (request.time, request.priority) == (8 * 3600, 4)
    assert (as_user(U, client.cancel_all), shared.job(others).state) == ([job], "waiting")

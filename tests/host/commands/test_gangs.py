"""What distributed training needs of a gang."""

import socket
import sys

import pytest

from moorage.host.controller.launch import PORTS
from moorage.model.errors import MoorageError
from tests.support import eventually

# Rank 0 adds up what the others send it.
REDUCE = """
import os, socket, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 0:
    with socket.create_server(address) as server:
        print(sum(int(server.accept()[0].recv(9)) for _ in range(size - 1)))
else:
    for _ in range(3000):
        with socket.socket() as peer:
            if peer.connect_ex(address) == 0:
                peer.sendall(b"%d" % rank)
                break
        time.sleep(0.02)
"""


def test_the_tasks_of_gangs_find_their_own_peers_on_free_ports(box):
    first = box.submit("echo $MASTER_PORT", gang=True)
    following = PORTS[(PORTS.index(int(box.output(first))) + 1) % len(PORTS)]
    with socket.socket() as squatter:
        squatter.bind(("127.0.0.1", following))
        jobs = [box.client.submit([sys.executable, "-Sc", REDUCE], count=size, gang=True).id for size in (3, 4)]
        assert list(map(box.output, jobs)) == ["3\n", "6\n"]


def test_each_task_sees_all_the_gangs_gpus_and_its_own_at_its_local_rank(box):
    job = box.submit("echo $LOCAL_RANK $MOORAGE_GPUS $CUDA_VISIBLE_DEVICES", gpus=1, count=3, gang=True)
    rows = [line.split() for line in box.output(job).splitlines()]
    assert {visible for *_, visible in rows} == {",".join(own for _, own, _ in rows)}
    assert [rank for rank, *_ in rows] == ["0", "1", "2"]


def test_a_gang_is_retried_and_requeued_whole_even_across_a_crash(server):
    line = (
        "echo $MOORAGE_RESTARTS; case $MOORAGE_RESTARTS$RANK in 00|2?) ;; "
        "01) until [ -e go ]; do sleep 0.02; done; exit 1;; "
        "*) trap '' TERM; touch up$MOORAGE_RESTARTS$RANK; sleep 600;; esac"
    )
    job = server.start(cpus=4).submit(line, count=3, gang=True, retries=1)
    follower = server.submit("true", after=[job])
    server.client.wait(job, 0)
    eventually((server.folder / "up02").exists)
    (server.folder / "go").touch()
    eventually(lambda: server.job(job).running == 1 or server.log(job, task=1) == "0\n1\n")
    server.restart()
    eventually(lambda: len(list(server.folder.glob("up1?"))) == 3)
    with pytest.raises(MoorageError, match="requeue the whole job"):
        server.client.requeue(job, [1])
    server.client.requeue(job)
    assert server.output(job).split() == ["0", "1", "2"] * 3
    assert server.client.wait(follower).state == "completed"

"""Which GPUs are given out, and under which numbers."""

from contextlib import closing

from moorage.devices.discovery import rocm_order
from tests.host.support.queues import PREEMPTING
from tests.host.support.server import Server, gpu_uuid
from tests.support import eventually

MIB = 2**20
AMD_GPU = '<object type="PCIDev" pci_busid="0000:{}:00.0" pci_type="0380 [1002:7408]"/>'


def test_numbers_follow_the_bus_and_count_the_gpus_that_the_server_may_not_use(server):
    server.report_gpus(count=3, buses=[9, 7, 8], bad_links=[0])
    server.env["CUDA_VISIBLE_DEVICES"] = "2"
    job = server.start().submit("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $MOORAGE_GPU_UUIDS", gpus=1)
    assert server.output(job) == f"2 PCI_BUS_ID {gpu_uuid(0)}\n"
    [remark] = server.client.server_info().remarks
    assert remark.startswith(f"{gpu_uuid(0)} is given out as if it had no NVLinks")


def test_a_small_process_blocks_no_gpu_but_a_client_of_mps_does(server):
    server.report_gpus(users=[(1, 0, 200 * MIB), (2, 1, 30 * MIB)], mps_users=[(3, 1, 2000 * MIB)], count=2)
    job = server.start(cpus=4, gpus=2).submit("echo $CUDA_VISIBLE_DEVICES", gpus=1, count=2)
    assert server.output(job) == "0\n0\n"
    assert server.client.server_info().remarks == [f"{gpu_uuid(1)} is used outside the queue, by process 3"]


def test_the_server_holds_no_gpu_between_polls_and_leaves_a_drained_one_alone(server):
    server.report_gpus(count=2)
    server.start(cpus=2, gpus=2).client.drain([1])
    calls = server.folder / "nvml-calls"
    assert calls.read_text().endswith("shutdown\n")
    calls.write_text("")
    server.hold("gate")  # An idle server polls only now and then.
    eventually(lambda: calls.read_text().endswith("shutdown\n"))
    assert set(calls.read_text().split()) == {"0", "shutdown"}


def test_two_servers_never_give_out_the_same_gpu(server, tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("other"))) as other:
        for each in server, other:
            each.report_gpus(count=2)
            each.start(cpus=4, gpus=2)
        late = other.submit("echo $CUDA_VISIBLE_DEVICES; exec sleep 600", gpus=1, count=2, hold=True)
        first = server.submit("echo $CUDA_VISIBLE_DEVICES; exec sleep 600", gpus=1)
        taken = eventually(lambda: server.log(first))
        server.kill()
        other.client.release(late)
        assert {eventually(lambda: other.log(late)), taken} == {"0\n", "1\n"}
        assert "by a job of another Moorage server" in other.cli("why", late).stdout
        assert server.start().job(first).state == "running"
        server.client.cancel(first)
        eventually(lambda: sorted(other.log(late).split()) == ["0", "1"])


def test_amd_gpus_are_given_out_with_rocms_variables(server):
    file = server.folder / "amd.xml"
    cpus = '<object type="NUMANode" os_index="0" cpuset="0xf" nodeset="0x1" local_memory="1073741824"/>'
    cpus += "".join(f'<object type="PU" os_index="{cpu}"/>' for cpu in range(4))
    gpus = "".join(map(AMD_GPU.format, (10, 20)))
    file.write_text(f'<topology version="2.0"><object type="Machine">{cpus}{gpus}</object></topology>')
    server.start("--topology", file).client.drain([0])
    line = 'echo "$ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES"'
    inherited = {"HIP_VISIBLE_DEVICES": "0,1"}
    assert [server.output(server.submit(line, gpus=n, env=inherited)) for n in (1, 0)] == ["1/0/0\n", "//\n"]


def test_rocm_numbers_gpus_by_their_kfd_nodes(tmp_path):
    for node, properties in {
        0: "simd_count 0",
        2: "simd_count 4\nlocation_id 49920\ndomain 1",
        10: "simd_count 4\nlocation_id 769",
    }.items():
        (directory := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        (directory / "properties").write_text(properties)
    assert rocm_order(tmp_path) == ["0001:c3:00.0", "0000:03:00.1"]


def test_a_gpu_comes_with_its_share_of_the_cpus_unless_a_quota_forbids(server):
    queues = PREEMPTING + "          - {name: few, resources: {max: {vcore: 2}}}"
    server.start(cpus=24, gpus=4, config=queues)
    asked = (
        {"gpus": 1},
        {"gpus": 4},
        {"gpus": 0.25},
        {"gpu_memory": "40G"},
        {"gpus": 1, "cpus": 1},
        {"gpus": 1, "queue": "few"},
        {},
    )
    assert [server.job(server.submit("true", **each)).request.cpus for each in asked] == [6, 24, 1, 3, 1, 1, 1]

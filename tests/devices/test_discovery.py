import os

import pynvml
import pytest

from moorage.devices.discovery import discover
from moorage.devices.hardware import AMD_GPU, NIC, RDMA
from moorage.devices.hwloc import read_hwloc
from moorage.devices.nvml import GpuState, Nvml
from moorage.model.quantity import GPU
from moorage.model.resources import Resources
from tests.devices.support.fake_nvml import Driver, gpu
from tests.devices.support.machines import GIB
from tests.devices.support.sysfs import GPU_MEMORY_XML, add_pci, write, write_gpu_memory_machine
from tests.support import moorage

FIRST, SECOND, THIRD = "0000:3b:00.0", "0000:3c:00.0", "0000:af:00.0"


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus = [gpu(2, THIRD, ["switch"] * 3), gpu(0, FIRST, [SECOND] * 2), gpu(1, SECOND, [FIRST] * 2)]
    Driver(gpus).install(monkeypatch)
    return gpus


@pytest.fixture
def root(tmp_path):
    """Two sockets, each of two cores with two threads and 4 GiB."""
    system = tmp_path / "sys/devices/system"
    write(system, {"cpu/online": "0-7"})
    for id, cpus, distance in (0, "0-1,4-5", "10 21"), (2, "2-3,6-7", "21 10"):
        meminfo = f"Node {id} MemTotal:  4194304 kB"
        write(system / f"node/node{id}", {"cpulist": cpus, "distance": distance, "meminfo": meminfo})
    for cpu in range(8):
        files = {"thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}", "physical_package_id": cpu % 4 // 2}
        write(system / f"cpu/cpu{cpu}/topology", files)
    add_pci(tmp_path, FIRST, {"class": "0x030200", "numa_node": 0}, "pci0000:3a/0000:3a:00.0")
    add_pci(tmp_path, SECOND, {"class": "0x030200", "numa_node": -1, "local_cpus": "ff"})
    add_pci(tmp_path, THIRD, {"class": "0x030200", "numa_node": -1, "local_cpus": "cc"})
    add_pci(tmp_path, "0000:01:00.0", {"class": "0x020000", "numa_node": 0, "net/eth0/mtu": 1500})
    add_pci(tmp_path, "0000:02:00.0", {"class": "0x020000", "numa_node": 2, "infiniband/mlx5_0/node_type": 1})
    add_pci(tmp_path, "0000:03:00.0", {"class": "0x038000", "numa_node": 2, "mem_info_vram_total": GIB})
    add_pci(tmp_path, "0000:04:00.0", {"class": "0x030000", "numa_node": 0})
    return tmp_path


def test_sysfs_and_the_driver_together_describe_a_machine(root, gpus):
    found = discover(root=root)
    assert found.capacity == Resources.parse({"vcore": 8, "memory": "8Gi"})
    assert [(node.id, node.socket, node.cores, node.distances) for node in found.numa] == [
        (0, 0, ((0, 4), (1, 5)), (10, 21)),
        (2, 1, ((2, 6), (3, 7)), (21, 10)),
    ]
    assert [(device.id, device.resource, device.numa) for device in found.devices] == [
        ("GPU-0000", GPU, (0,)),
        ("GPU-0001", GPU, ()),
        ("GPU-0002", GPU, (2,)),
        ("eth0", NIC, (0,)),
        ("mlx5_0", RDMA, (2,)),
        ("amd-gpu0", AMD_GPU, (2,)),
    ]
    first, _, third = found.devices[:3]
    assert (first.model, first.memory, first.pcie) == ("Model A", 80 * GIB, ("pci0000:3a", "0000:3a:00.0"))
    assert (first.links, third.switch_links) == ((("GPU-0001", 2),), 3)


def test_only_what_the_process_may_use_is_found(root, gpus, monkeypatch):
    write(root, {"proc/self/status": "Cpus_allowed_list:\t0-1,4\nMems_allowed_list:\t0"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0, GPU-0002")
    found = discover(root=root)
    assert found.capacity == Resources.parse({"vcore": 3, "memory": "4Gi"})
    assert [node.cores for node in found.numa] == [((0, 4), (1,)), ()]
    assert [(d.id, d.numa, d.links) for d in found.devices[:2]] == [("GPU-0000", (0,), ()), ("GPU-0002", (2,), ())]


CGROUPS = {
    "0::/a/b": {"a/memory.max": GIB, "a/b/memory.max": "max", "a/b/cpu.max": "250000 100000"},
    "2:memory:/a\n1:cpu,cpuacct:/": {
        "memory/a/memory.limit_in_bytes": GIB,
        "cpu,cpuacct/cpu.cfs_quota_us": 250000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["v2", "v1"])
def test_cgroup_limits_bound_the_capacity(root, gpus, membership):
    write(root, {"proc/self/cgroup": membership})
    write(root / "sys/fs/cgroup", CGROUPS[membership])
    assert discover(root=root).capacity == Resources.parse({"vcore": 2.5, "memory": "1Gi"})


def test_a_kernel_without_numa_has_one_node(tmp_path, gpus):
    write(tmp_path, {"sys/devices/system/cpu/online": "0-2", "proc/meminfo": "MemTotal: 1048576 kB"})
    found = discover(root=tmp_path)
    assert [(node.id, node.cpus, node.memory) for node in found.numa] == [(0, 3, GIB)]
    assert {device.numa for device in found.devices} == {(0,)}


def test_a_tree_with_gpu_memory_nodes_agrees_with_what_hwloc_made_of_it(tmp_path, monkeypatch):
    expected = read_hwloc(GPU_MEMORY_XML)
    write_gpu_memory_machine(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Driver([gpu(number, device.address) for number, device in enumerate(expected.devices)]).install(monkeypatch)
    found = discover(root=tmp_path)
    assert found.capacity == expected.capacity
    for field in "id", "cores", "memory", "distances":
        assert [getattr(node, field) for node in found.numa] == [getattr(node, field) for node in expected.numa]
    assert [device.numa for device in found.devices] == [device.numa for device in expected.devices]


@pytest.mark.parametrize("fault", ["lost", "ecc_errors", "mig"])
def test_polling_sees_processes_a_failure_and_the_recovery(root, gpus, fault):
    nvml = Nvml()
    found = discover(nvml, root)
    gpus[0].processes = {4321: GIB, 4322: -1}
    setattr(gpus[1], fault, 1)
    states = nvml.poll()
    assert states["GPU-0002"] == GpuState(True, {4321: GIB, 4322: 0})
    ailing = found.with_health({id: state.healthy for id, state in states.items()})
    assert [device.id for device in ailing.devices if not device.healthy] == ["GPU-0000"]
    setattr(gpus[1], fault, 0)
    assert ailing.with_health({id: state.healthy for id, state in nvml.poll().items()}) == found


def test_a_gpu_that_is_lost_at_the_start_is_left_out(gpus):
    gpus[1].lost = True
    assert [(device.id, device.links) for device in Nvml().gpus()] == [("GPU-0001", ()), ("GPU-0002", ())]


def test_this_machine_is_found_and_drawn():
    assert {cpu for node in discover().numa for core in node.cores for cpu in core} == os.sched_getaffinity(0)
    run = moorage("topology")
    assert "NUMA node" in run.stdout
    assert "Confinement: CPUs are pinned" in run.stdout


def test_a_driver_that_does_not_start_is_named(gpus, monkeypatch):
    assert Nvml().error is None
    monkeypatch.setattr(Driver, "nvmlInitWithFlags", lambda *_: pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    assert "version mismatch" in Nvml().error

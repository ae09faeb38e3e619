import json
from collections import Counter

import pytest

from moorage.devices import hwloc
from moorage.devices.hardware import AMD_GPU, NIC, RDMA
from moorage.devices.hwloc import parse_hwloc, read_hwloc
from moorage.devices.machine import TopologyError, machine_for
from moorage.model.codec import event_from
from moorage.model.quantity import GPU
from tests.devices.support import hwloc_xml
from tests.devices.support.machines import GIB, request
from tests.devices.support.sysfs import GPU_MEMORY_XML
from tests.support import moorage

MACHINES = {  # builder: (NUMA nodes, CPUs, devices by type and node)
    hwloc_xml.nvswitch_machine: (2, 4, {(GPU, 0): 8, (GPU, 1): 8}),
    hwloc_xml.direct_link_machine: (2, 16, {(GPU, 0): 2, (GPU, 1): 2}),
    GPU_MEMORY_XML.read_bytes: (6, 16, {(GPU, 0): 2, (GPU, 8): 2}),
    hwloc_xml.many_socket_machine: (24, 384, {(NIC, 0): 2, (NIC, 4): 4, (RDMA, 6): 1}),
    hwloc_xml.mixed_vendor_machine: (2, 8, {(GPU, 0): 1, (GPU, 1): 2, (AMD_GPU, 1): 1, (RDMA, 1): 1, (NIC, 1): 1}),
    hwloc_xml.virtual_function_machine: (2, 16, {(NIC, 0): 8, (NIC, 1): 1, (RDMA, 1): 1}),
    hwloc_xml.cluster_on_die_machine: (4, 28, {(NIC, 2): 1}),
}

TWO_SOCKETS = """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0x7" nodeset="0x1,,0x1">
    <object type="Package" os_index="0" nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x5" local_memory="1073741824"/>
      <object type="Core"><object type="PU" os_index="0"/><object type="PU" os_index="2"/></object>
      <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0302 [10de:0001]">
        <object type="OSDev" name="cuda0"><info name="GPUModel" value="Model A"/></object>
      </object>
    </object>
    <object type="Package" os_index="1" nodeset="0x1,,0x0">
      <object type="NUMANode" os_index="64" cpuset="0x2" local_memory="1073741824"/>
      <object type="Core"><object type="PU" os_index="1"/></object>
      <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:0001]"/>
    </object>
    <object type="PCIDev" pci_busid="0000:c1:00.0" pci_type="0200 [8086:0001]"/>
  </object>
  <distances2 type="NUMANode"><indexes>64 0</indexes><u64values>10 21 22 10</u64values></distances2>
</topology>
"""


@pytest.mark.parametrize("build", MACHINES)
def test_nodes_cpus_and_devices_are_counted(build):
    found = parse_hwloc(build())
    devices = Counter((device.resource, *device.numa) for device in found.devices)
    assert (len(found.numa), found.capacity["vcore"] // 1000, devices) == MACHINES[build]
    assert machine_for(found.numa, found.devices).cpus == MACHINES[build][1]


def test_links_through_switches_and_direct_links():
    assert {(gpu.switch_links, gpu.links) for gpu in parse_hwloc(hwloc_xml.nvswitch_machine()).devices} == {(6, ())}
    first, second, *_ = parse_hwloc(hwloc_xml.direct_link_machine()).devices
    assert first.links == ((second.id, 2),)


def test_pairs_of_gpus_share_their_nearest_pcie_switch():
    found = parse_hwloc(hwloc_xml.nvswitch_machine())
    host, ids = machine_for(found.numa, found.devices), [gpu.id for gpu in found.devices]
    assert host.choose(host.force(0, request(), ids[:1]).load, request(gpu=2)).devices == tuple(ids[2:4])


def test_gpu_memory_nodes_add_neither_cpus_nor_main_memory():
    found = read_hwloc(GPU_MEMORY_XML)
    assert {node.id: node.cpus for node in found.numa} == {0: 8, 8: 8} | dict.fromkeys(range(252, 256), 0)
    assert found.capacity["memory"] == 128 * GIB * 1000
    assert {gpu.memory for gpu in found.devices} == {16 * GIB}


def test_sparse_ids_threads_distances_and_a_device_without_a_place():
    found = parse_hwloc(TWO_SOCKETS.encode())
    nodes = [(node.id, node.socket, node.cores, node.distances) for node in found.numa]
    assert nodes == [(0, 0, ((0, 2),), (10, 22)), (64, 1, ((1,),), (21, 10))]
    assert [(device.id, device.numa) for device in found.devices] == [("gpu0", (0,)), ("gpu1", (64,)), ("nic0", ())]


@pytest.mark.parametrize(
    "saved", [TWO_SOCKETS.encode("utf-8-sig"), TWO_SOCKETS.replace("\n", "\r\n").encode(), f"\n{TWO_SOCKETS}".encode()]
)
def test_the_way_a_file_was_saved_changes_nothing(saved):
    assert parse_hwloc(saved) == parse_hwloc(TWO_SOCKETS.encode())


ERRORS = {  # message: (old text, new text)
    "format 2 or 3": (' version="2.0"', ""),
    "not XML.*line 21": ("</topology>", ""),
    "line 7: os_index should be a whole number": ('os_index="2"', 'os_index="-2"'),
    "line 6: `zz` is not a set": ('cpuset="0x5"', 'cpuset="zz"'),
    "line 17: a PCIDev needs a pci_type": ("0200 [8086:0001]", "?"),
    "2 objects cannot have 3 distances": ("22 10", "22"),
    "CPU 0 is listed 2 times": ('os_index="2"', 'os_index="0"'),
    "out of range": ('os_index="2"', 'os_index="99999999999"'),
    "at least one PU": ('"PU"', '"Misc"'),
    "declares no entities": ('SYSTEM "hwloc2.dtd"', '[<!ENTITY a "aaaa">]'),
    "nested 128 deep": ("</topology>", "<object>" * hwloc.MAX_DEPTH),
    "at most 300,000 elements": ("</topology>", "<a/>" * hwloc.MAX_ELEMENTS),
    "over 65,536 characters": ("0x5", "0," * hwloc.MAX_ATTRIBUTE_LENGTH),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(message):
    with pytest.raises(TopologyError, match=message):
        parse_hwloc(TWO_SOCKETS.replace(*ERRORS[message]).encode())


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(100 * hwloc.MAX_BYTES)
    with pytest.raises(TopologyError, match=r"huge\.xml: the file is larger than 32 MiB"):
        read_hwloc(tmp_path / "huge.xml")


def test_the_command_draws_a_file_and_prints_it_as_a_node(tmp_path):
    path = tmp_path / "machine.xml"
    path.write_text(TWO_SOCKETS.replace("Model A", "Model&#155;A"))
    drawing = moorage("topology", "--from", path).stdout
    for line in "NUMA node 0: CPUs 0,2 in 1 core, 1Gi", r"Model\x9bA", "no known NUMA node", "gpu0  -     SYS":
        assert line in drawing
    fields = json.loads(moorage("topology", "--from", path, "--json").stdout)
    assert event_from({"at": 0, "type": "node", "id": "n", **fields}) == read_hwloc(path).node_event("n", 0)


def test_the_command_names_a_missing_file(tmp_path):
    run = moorage("topology", "--from", tmp_path / "none.xml")
    assert (run.returncode, run.stderr) == (1, f"Error: {tmp_path}/none.xml: No such file or directory\n")

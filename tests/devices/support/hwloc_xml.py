"""Made-up machines in hwloc's XML format, each with one trait of real ones."""

from itertools import count

NVIDIA, AMD, INTEL, MELLANOX, MATROX = "10de", "1002", "8086", "15b3", "102b"
MB_PER_NVLINK = 25_000


def element(kind, *children, **attributes):
    written = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return f'<object type="{kind}"{written}>{"".join(children)}</object>\n'


def bitmap(numbers):
    digits = f"{sum(1 << number for number in numbers):x}"
    digits = digits.zfill(-(-len(digits) // 8) * 8)
    return ",".join(f"0x{digits[start : start + 8]}" for start in range(0, len(digits), 8))


def numa_node(id, cpus, *devices, threads=1, parent="Package"):
    """`cpus` are in core order."""
    cores = (cpus[start : start + threads] for start in range(0, len(cpus), threads))
    return element(
        parent,
        element("NUMANode", os_index=id, cpuset=bitmap(cpus), local_memory=8 << 30),
        element("L3Cache", *(element("Core", *(element("PU", os_index=cpu) for cpu in core)) for core in cores)),
        *devices,
        os_index=id,
        nodeset=bitmap([id]),
    )


def os_device(name, index=0, **infos):
    lines = (f'<info name="{key}" value="{value}"/>' for key, value in infos.items())
    return element("OSDev", *lines, name=name, gp_index=index)


def pci(bus, pci_class, vendor, *os_devices, function=0, **attributes):
    address, pci_type = f"0000:{bus:02x}:00.{function}", f"{pci_class} [{vendor}:0001] [0000:0000] a1"
    return element("PCIDev", *os_devices, pci_busid=address, pci_type=pci_type, **attributes)


def bridge(bus, *children):
    return element("Bridge", *children, pci_busid=f"0000:{bus:02x}:01.0")


def gpu(number):
    return pci(0x10 + number, "0302", NVIDIA, os_device(f"nvml{number}", 100 + number, NVIDIAUUID=f"GPU-{number:04}"))


def nic(bus, function=0, driver_is_bound=True):
    return pci(bus, "0200", INTEL, *[os_device(f"eth{bus}_{function}")] * driver_is_bound, function=function)


def infiniband(bus, name):
    return pci(bus, "0207", MELLANOX, os_device(f"ib{bus}"), os_device(name, NodeGUID="0002:c903:0000:0001"))


def nvlink_matrix(names, bandwidth):
    """hwloc spreads a long list over several elements."""
    rows = (" ".join(str(1_000_000 if row == column else bandwidth(row, column)) for column in names) for row in names)
    indexes = "".join(f"<indexes>{name} </indexes>" for name in names)
    values = "".join(f"<u64values>{row} </u64values>" for row in rows)
    return f'<distances2hetero name="NVLinkBandwidth">{indexes}{values}</distances2hetero>'


def machine(*children, matrix="", version="2.0"):
    return f'<topology version="{version}">{element("Machine", *children)}{matrix}</topology>'.encode()


def nvswitch_machine():
    """16 GPUs, in pairs under PCIe switches, each with one link to each of the six NVSwitches of its board."""
    buses = count(0x80)

    def board(id):
        pairs = [bridge(next(buses), gpu(first), gpu(first + 1)) for first in range(8 * id, 8 * id + 8, 2)]
        switches = (pci(next(buses), "0680", NVIDIA, subtype="NVSwitch", gp_index=200 + 8 * id + n) for n in range(6))
        roots = bridge(next(buses), *pairs[:2]), bridge(next(buses), *pairs[2:], *switches)
        return numa_node(id, [2 * id, 2 * id + 1], *roots)

    board_of = {f"OSDev:{100 + n}": n // 8 for n in range(16)}
    board_of |= {f"PCIDev:{200 + 8 * id + n}": id for id in (0, 1) for n in range(6)}

    def bandwidth(row, column):
        return MB_PER_NVLINK * (board_of[row] == board_of[column] and row[0] != column[0])

    return machine(board(0), board(1), matrix=nvlink_matrix(list(board_of), bandwidth))


def direct_link_machine():
    """Each socket has two GPUs, with two links of the slower first generation to each other and to the socket."""
    socket_of = {f"OSDev:{100 + n}": n // 2 for n in range(4)} | {"Package:1": 0, "Package:2": 1}
    sockets = (numa_node(id, range(8 * id, 8 * id + 8), gpu(2 * id), gpu(2 * id + 1), threads=8) for id in (0, 1))
    matrix = nvlink_matrix(list(socket_of), lambda row, column: 40_000 * (socket_of[row] == socket_of[column]))
    return machine(*sockets, matrix=matrix)


def many_socket_machine():
    """24 sockets in groups of two, with a core's second thread numbered 192 after its first."""
    devices = {0: [nic(1), nic(2)], 4: [nic(3, function) for function in range(4)], 6: [infiniband(4, "qib0")]}
    cpus = [cpu for core in range(192) for cpu in (core, core + 192)]
    sockets = [numa_node(id, cpus[16 * id : 16 * id + 16], *devices.get(id, ()), threads=2) for id in range(24)]
    return machine(*(element("Group", *sockets[first : first + 2]) for first in range(0, 24, 2)))


def mixed_vendor_machine():
    """Format 3. Only OpenCL tells the AMD card from a management controller's display chip."""
    radeon = pci(0x84, "0300", AMD, os_device("opencl0d0", OpenCLGlobalMemorySize="3145728KiB"))
    not_compute = pci(5, "0300", MATROX), pci(6, "0300", AMD), pci(7, "0106", INTEL, os_device("sda"))
    return machine(
        numa_node(0, range(4), pci(3, "0302", NVIDIA), *not_compute, threads=2),
        numa_node(1, range(4, 8), gpu(1), pci(0x83, "0300", NVIDIA), radeon, infiniband(4, "mlx5_0"), nic(8)),
        version="3.0",
    )


def virtual_function_machine():
    """Most virtual functions have no driver bound. The RoCE card is of the Ethernet class."""
    roce = pci(9, "0200", MELLANOX, os_device("eth9"), os_device("mlx4_0"))
    functions = (nic(1, function, driver_is_bound=function == 0) for function in range(8))
    return machine(numa_node(0, range(8), *functions), numa_node(1, range(8, 16), nic(0x81), roce))


def cluster_on_die_machine():
    """Each socket is split into two NUMA nodes."""
    halves = [numa_node(id, range(7 * id, 7 * id + 7), *[nic(1)] * (id == 2), parent="Group") for id in range(4)]
    return machine(*(element("Package", *halves[2 * id : 2 * id + 2], os_index=id) for id in (0, 1)))

"""Read a machine from what `lstopo --of xml` writes, in formats 2 and 3."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from moorage.devices.hardware import AMD_GPU, Hardware, named, network_resource, parse_bitmap
from moorage.devices.layout import MAX_NUMA_NODES, TopologyError
from moorage.model.errors import quoted
from moorage.model.quantity import GPU, MEMORY, UNIT, VCORE
from moorage.model.resources import Resources
from moorage.model.topology import Device, NumaNode

MAX_BYTES = 32 << 20
MAX_DEPTH = 128
MAX_ELEMENTS = 300_000
MAX_ATTRIBUTE_LENGTH = 65_536

_NVIDIA, _AMD = 0x10DE, 0x1002
_DISPLAY_CLASS, _ACCELERATOR_CLASS = 0x03, 0x12
_NVLINK_MB_PER_SECOND = 25_000
_PCI_TYPE = re.compile(r"([0-9a-f]{4}) \[([0-9a-f]{4}):", re.IGNORECASE)
_GPU_MEMORY_INFOS = ("CUDAGlobalMemorySize", "RSMIVRAMSize", "OpenCLGlobalMemorySize")


class _Place(Struct, frozen=True):
    """An object, and what it inherits from those above it."""

    element: Element
    nodeset: str = ""
    socket: int | None = None
    core: Element | None = None
    bridges: tuple[str, ...] = ()


def read_hwloc(path: str | PathLike[str]) -> Hardware:
    try:
        with Path(path).open("rb") as file:
            return parse_hwloc(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise TopologyError(f"{path}: {error.strerror}") from None
    except TopologyError as error:
        raise TopologyError(f"{path}: {error}") from None


def parse_hwloc(content: bytes) -> Hardware:
    root = _parse_xml(content)
    if root.tag != "topology" or root.get("version", "1").partition(".")[0] not in ("2", "3"):
        raise TopologyError(
            "this is not hwloc XML in format 2 or 3; write it with `lstopo --of xml` of hwloc 2 or later"
        )
    places: defaultdict[str, list[_Place]] = defaultdict(list)
    for place in _walk(_Place(root)):
        places[place.element.get("type", "")].append(place)
    if not (places["PU"] and 0 < len(places["NUMANode"]) <= MAX_NUMA_NODES):
        raise TopologyError(f"a machine needs at least one PU, and from 1 to {MAX_NUMA_NODES:,} NUMANode objects")
    numa = _numa_nodes(root, places)
    try:
        numa, devices = msgspec.convert(
            msgspec.to_builtins((numa, _devices(root, places, numa))), tuple[tuple[NumaNode, ...], tuple[Device, ...]]
        )
    except msgspec.ValidationError as error:
        raise TopologyError(f"a value is out of range: {error}") from None
    main_memory = sum(node.memory for node in numa if node.cpus)
    return Hardware(
        Resources({VCORE: sum(node.cpus for node in numa) * UNIT, MEMORY: main_memory * UNIT}), numa, devices
    )


def _parse_xml(content: bytes) -> Element:
    if len(content) > MAX_BYTES:
        raise TopologyError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        if depth > MAX_DEPTH or elements > MAX_ELEMENTS:
            raise TopologyError(f"the XML may hold at most {MAX_ELEMENTS:,} elements, nested {MAX_DEPTH} deep")
        if max(map(len, attributes.values()), default=0) > MAX_ATTRIBUTE_LENGTH:
            raise TopologyError(f"line {parser.CurrentLineNumber}: a value is over {MAX_ATTRIBUTE_LENGTH:,} characters")
        builder.start(tag, attributes | {"line": str(parser.CurrentLineNumber)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_declaration(*_: object) -> None:
        raise TopologyError(f"line {parser.CurrentLineNumber}: hwloc XML declares no entities or attributes")

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, builder.data
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse_declaration
    try:
        parser.Parse(content.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise TopologyError(f"this is not XML as `lstopo --of xml` writes it: {error}") from None
    return builder.close()


def _number(element: Element, text: str | None, what: str) -> int:
    if not (text and text.isascii() and text.isdigit() and len(text) < 20):
        raise TopologyError(f"line {element.get('line')}: {what} should be a whole number, not {quoted(text or '')}")
    return int(text)


def _os_index(element: Element) -> int:
    return _number(element, element.get("os_index"), "os_index")


def _bitmap(element: Element, text: str) -> int:
    with suppress(ValueError):
        return parse_bitmap(text.replace("0xf...f", "0xffffffff"))
    raise TopologyError(f"line {element.get('line')}: {quoted(text)} is not a set of CPUs or NUMA nodes")


def _infos(element: Element) -> dict[str, str]:
    return {info.get("name", ""): info.get("value", "") for info in element.iter("info")}


def _walk(parent: _Place) -> Iterator[_Place]:
    for element in parent.element.findall("object"):
        kind = element.get("type")
        place = replace(parent, element=element, nodeset=element.get("nodeset", parent.nodeset))
        if kind == "Package" and "os_index" in element.attrib:
            place = replace(place, socket=_os_index(element))
        elif kind == "Core":
            place = replace(place, core=element)
        elif kind == "Bridge":
            bridge = element.get("pci_busid") or element.get("bridge_pci", "")
            place = replace(place, bridges=(*parent.bridges, bridge))
        yield place
        yield from _walk(place)


def _matrix(root: Element, path: str) -> Iterator[tuple[str, str, int]]:
    """Row, column and value of each cell of a distance matrix that the file may have."""
    element = root.find(path)
    if element is None:
        return
    names, values = (
        " ".join(part.text or "" for part in element.iter(tag)).split() for tag in ("indexes", "u64values")
    )
    if len(values) != len(names) ** 2:
        raise TopologyError(f"line {element.get('line')}: {len(names)} objects cannot have {len(values)} distances")
    for position, value in enumerate(values):
        yield names[position // len(names)], names[position % len(names)], _number(element, value, "a distance")


def _numa_nodes(root: Element, places: dict[str, list[_Place]]) -> tuple[NumaNode, ...]:
    # Special memory repeats its neighbours' CPUs, so a CPU belongs to the nearest node of ordinary memory.
    claims = sorted(
        (node.get("subtype", "DRAM") != "DRAM", (cpus := _bitmap(node, node.get("cpuset", ""))).bit_count(), id, cpus)
        for node in (place.element for place in places["NUMANode"])
        for id in [_os_index(node)]
    )
    cores: defaultdict[int, dict[Element, list[int]]] = defaultdict(dict)
    sockets: defaultdict[int, set[int | None]] = defaultdict(set)
    for thread in places["PU"]:
        cpu = _os_index(thread.element)
        home = next((id for _, _, id, cpus in claims if cpus >> cpu & 1), claims[0][2])
        cores[home].setdefault(thread.element if thread.core is None else thread.core, []).append(cpu)
        sockets[home].add(thread.socket)

    ids = sorted(id for _, _, id, _ in claims)
    distances = {(row, column): far for row, column, far in _matrix(root, "distances2[@type='NUMANode']")}
    nodes = []
    for place in places["NUMANode"]:
        id = _os_index(place.element)
        threads = tuple(map(tuple, cores[id].values()))
        row = [distances[key] for other in ids if (key := (str(id), str(other))) in distances]
        node = NumaNode(
            id,
            sum(map(len, threads)),
            threads,
            socket=sockets[id].pop() if len(sockets[id]) == 1 else place.socket,
            memory=_number(place.element, place.element.get("local_memory", "0"), "local_memory"),
            distances=tuple(row) if len(row) == len(ids) else (),
        )
        nodes.append(node)
    return tuple(sorted(nodes, key=lambda node: node.id))


def _devices(root: Element, places: dict[str, list[_Place]], numa: tuple[NumaNode, ...]) -> list[Device]:
    own_memory = {
        _infos(node).get("PCIBusID", ""): int(node.get("local_memory", "0"))
        for node in (place.element for place in places["NUMANode"])
        if node.get("subtype") == "GPUMemory"
    }
    found = [(place.element, device) for place in places["PCIDev"] if (device := _device(place, numa, own_memory))]
    found.sort(key=lambda pair: pair[1].address)
    devices = named(device for _, device in found)

    owners = {
        f"{part.get('type')}:{part.get('gp_index')}": device.id
        for (element, _), device in zip(found, devices, strict=True)
        for part in element.iter("object")
    }
    switches = {f"PCIDev:{part.get('gp_index')}" for part in root.iterfind(".//object[@subtype='NVSwitch']")}
    direct: defaultdict[str, dict[str, int]] = defaultdict(dict)
    switched: Counter[str] = Counter()
    for row, column, bandwidth in _matrix(root, "*[@name='NVLinkBandwidth']"):
        if bandwidth and row in owners:
            one, other, links = owners[row], owners.get(column), max(1, round(bandwidth / _NVLINK_MB_PER_SECOND))
            if column in switches:
                switched[one] += links
            elif other and other != one:
                direct[one][other] = direct[other][one] = links
    return [
        replace(device, links=tuple(direct[device.id].items()), switch_links=switched[device.id]) for device in devices
    ]


def _device(place: _Place, numa: tuple[NumaNode, ...], own_memory: dict[str, int]) -> Device | None:
    element = place.element
    pci_type = _PCI_TYPE.match(element.get("pci_type", ""))
    if not pci_type:
        raise TopologyError(f"line {element.get('line')}: a PCIDev needs a pci_type such as `0302 [10de:1db8]`")
    pci_class, vendor = (int(part, 16) for part in pci_type.groups())
    address, infos = element.get("pci_busid", ""), _infos(element)
    sizes = [infos[name].removesuffix("KiB") for name in _GPU_MEMORY_INFOS if name in infos]
    memory = _number(element, sizes[0], "a GPU's memory") * 1024 if sizes else own_memory.get(address, 0)
    # Ports have an address, and RDMA devices a GUID, in both formats; `osdev_type` changes its meaning between them.
    ports = [(part.get("name", ""), _infos(part)) for part in element.findall("object")]
    rdma = [name for name, attributes in ports if "NodeGUID" in attributes or name.startswith("mlx")]

    id, resource = "", None
    if pci_class >> 8 in (_DISPLAY_CLASS, _ACCELERATOR_CLASS):
        # AMD also makes the display chips of management controllers, which no compute library knows.
        if vendor == _NVIDIA or address in own_memory:
            id, resource = infos.get("NVIDIAUUID", ""), GPU
        elif vendor == _AMD and (memory or pci_class != _DISPLAY_CLASS << 8):
            resource = AMD_GPU
    elif resource := network_resource(pci_class, bool(rdma)):
        id = next(iter(rdma + [name for name, _ in ports]), "")
    if resource is None:
        return None
    model = infos.get("GPUModel") or infos.get("PCIDevice", "")
    return Device(id, resource, _locality(place, numa), memory=memory, model=model, address=address, pcie=place.bridges)


def _locality(place: _Place, numa: tuple[NumaNode, ...]) -> tuple[int, ...]:
    nodeset = _bitmap(place.element, place.nodeset)
    near = [node for node in numa if nodeset >> node.id & 1]
    if len(near) == len(numa) and sum(bool(node.cpus) for node in numa) > 1:
        return ()  # hwloc hangs a device from the whole machine when firmware does not say where it is.
    return tuple(node.id for node in [node for node in near if node.cpus] or near)

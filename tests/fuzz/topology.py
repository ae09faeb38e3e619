"""Coverage-guided fuzzing of the hwloc reader, and of choices on whatever it accepts. It needs `pip install atheris`.

python tests/fuzz/topology.py -max_total_time=60 -max_len=8000 -timeout=10 FOLDER_WITH_A_SMALL_XML_FILE
"""

import sys

import atheris

with atheris.instrument_imports(include=["moorage.devices"]):
    from moorage.devices.hwloc import parse_hwloc
    from moorage.devices.machine import TopologyError, machine_for
    from moorage.devices.usage import Request
    from moorage.model.codec import encoder, event_decoder
    from moorage.model.resources import Resources


def read(content):
    try:
        hardware = parse_hwloc(content)
    except TopologyError:
        return
    event = hardware.node_event("node", 0)
    assert event_decoder.decode(encoder.encode(event)) == event
    machine = machine_for(hardware.numa, hardware.devices)
    grant = machine.choose(0, Request(machine.capacity + Resources({"vcore": 1000}), aligned=True))
    assert (len(grant.devices), len(grant.cpus)) == (len(hardware.devices), 1)


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()

"""Coverage-guided fuzzing of what reads workloads, traces and node lists. It needs `pip install atheris`.

python tests/fuzz/traces.py -max_total_time=60 -max_len=1500 -timeout=10 EMPTY_FOLDER examples/traces
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["moorage.simulator"]):
    import moorage.simulator.input.traces.formats  # noqa: F401  The reader imports it late, and it must be instrumented.
    from moorage.model.codec import encoder, event_decoder
    from moorage.model.errors import MoorageError
    from moorage.simulator.input.detect import read_workload
    from moorage.simulator.input.traces.nodes import read_nodes


def read(content):
    """Whatever is accepted must give events that a workload file could hold."""
    file.seek(0)
    file.truncate()
    file.write(content)
    file.flush()
    for reader in (lambda: read_workload(Path(file.name)).events, lambda: read_nodes([file.name])):
        with suppress(MoorageError):
            events = reader()[-50:]
            assert event_decoder.decode_lines(encoder.encode_lines(events)) == events


with tempfile.NamedTemporaryFile() as file:
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()

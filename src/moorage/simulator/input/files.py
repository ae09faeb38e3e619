"""Reads the bytes and the text of a workload or a trace."""

from io import BufferedIOBase

from moorage.model.errors import MoorageError

MAX_BYTES = 1 << 30
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


def read_bytes(path: str) -> bytes:
    """The file's content, unpacked if it is gzipped. Pipes work too."""
    content = bytearray()
    with open(path, "rb") as file:
        (_unpack if file.peek(2).startswith(_GZIP_MAGIC) else _read)(file, content, path)
    return bytes(content)


def _read(source: BufferedIOBase, content: bytearray, path: str) -> None:
    # One read up to the limit would set that much memory aside, which fails under `ulimit -v`.
    while chunk := source.read1(_CHUNK):
        content += chunk
        if len(content) > MAX_BYTES:
            raise MoorageError(f"{path} holds more than {MAX_BYTES >> 20:,} MiB; replay it in parts")


def _unpack(file: BufferedIOBase, content: bytearray, path: str) -> None:
    import gzip
    import zlib

    try:
        _read(gzip.GzipFile(fileobj=file), content, path)
    except (EOFError, zlib.error, OSError) as error:
        problem = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
        line = content.count(b"\n") + 1
        raise MoorageError(f"{path}, line {line}: the gzip data {problem}; copy the file again") from None


def decode_text(content: bytes, path: str) -> str:
    """Decodes the encodings in which editors and spreadsheets save tables, and normalises line ends."""
    from charset_normalizer import from_bytes

    match = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10).best()
    if match is None or "\0" in (text := str(match)):
        raise MoorageError(f"{path} is not text; save a spreadsheet as CSV, and unpack any archive but gzip")
    return text.replace("\r\n", "\n").replace("\r", "\n")

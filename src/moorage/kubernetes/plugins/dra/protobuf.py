"""Adding to a claim in the API server's binary format.

The server keeps a driver's opaque parameters as the bytes that it was sent, and compares them as such. Any write in
JSON lays them out anew, and is then refused for changing what is immutable. In protobuf they pass through untouched,
and a message that is appended to another is merged into it, so nothing but the envelope has to be read.
"""

from moorage.kubernetes.plugins.dra.objects import Consumer

CONTENT_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"

# The numbers of fields.
_OBJECT = 2
_METADATA, _STATUS = 1, 3
_RESOURCE_VERSION, _FINALIZERS = 6, 14
_RESERVED_FOR = 2
_RESOURCE, _NAME, _UID = 3, 4, 5


def finalizer(name: str) -> bytes:
    return _field(_METADATA, _field(_FINALIZERS, name.encode()))


def reservation(consumer: Consumer) -> bytes:
    texts = {_RESOURCE: consumer.resource, _NAME: consumer.name, _UID: consumer.uid}
    return _field(_STATUS, _field(_RESERVED_FOR, b"".join(_field(at, text.encode()) for at, text in texts.items())))


def extended(reply: bytes, addition: bytes, version: str) -> bytes:
    """A claim as the server sent it, with the addition, to be taken only in place of that version."""
    addition += _field(_METADATA, _field(_RESOURCE_VERSION, version.encode()))
    parts, position = [_MAGIC], len(_MAGIC)
    while position < len(reply):
        number, size, shift = reply[position] >> 3, 0, 0
        while True:
            position += 1
            size |= (reply[position] & 0x7F) << shift
            shift += 7
            if reply[position] < 0x80:
                break
        content = reply[position + 1 : position + 1 + size]
        parts.append(_field(number, content + addition if number == _OBJECT else content))
        position += 1 + size
    return b"".join(parts)


def _field(number: int, content: bytes) -> bytes:
    head, size = [number << 3 | 2], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content

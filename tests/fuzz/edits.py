"""Edits to valid samples, steered by a fuzzer's data.

Decoders of JSON and YAML are compiled code that gives a fuzzer no guidance, so from raw bytes it seldom gets past them.
"""

import copy
import json

ODD_NUMBERS = 0, -1, 1, 0.5, 101, 20_000, 2**31, 2**63, 10**30, 1e308
ODD_TEXTS = "", " ", "cpu", "vcore", "pods", "name", "1e99", "0", "\u0663", "\u00b2", "x" * 2000, "9" * 5000, "root..a"
ODD_VALUES = None, True, [], {}, [None], {"": ""}, *ODD_NUMBERS, *ODD_TEXTS


def text(data):
    return data.ConsumeUnicodeNoSurrogates(data.ConsumeIntInRange(0, 12))


def spliced(data, written):
    start = data.ConsumeIntInRange(0, len(written))
    insert = text(data) if data.ConsumeBool() else data.PickValueInList(list(ODD_TEXTS))
    return written[:start] + insert + written[start + data.ConsumeIntInRange(0, 8) :]


def edited(data, sample):
    """A copy in which a few values are replaced, renamed, repeated or removed."""
    whole = json.loads(json.dumps(sample))
    for _ in range(data.ConsumeIntInRange(0, 4)):
        holder, key = data.PickValueInList(list(places(whole)) or [({0: 0}, 0)])
        match data.ConsumeIntInRange(0, 4):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, list):
                holder.append(copy.deepcopy(holder[key]))
            case 1:
                holder[data.PickValueInList([*ODD_TEXTS, text(data)])] = holder.pop(key)
            case 2 if isinstance(holder[key], str):
                holder[key] = spliced(data, holder[key])
            case _:
                holder[key] = copy.deepcopy(data.PickValueInList(list(ODD_VALUES)))
    return whole


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])

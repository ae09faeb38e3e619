"""CEL selectors, with Kubernetes' quantities and versions. The library is large, so import this only when needed."""

import re
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings
from semver import Version

from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.devices import PoolDevice
from moorage.kubernetes.plugins.dra.objects import SelectorError

MAX_CACHED_RESULTS = 4096
# The API server bounds the cost of one evaluation, but a cluster has many devices and the scheduler only one thread.
SPARE_SECONDS = 1
SECONDS_PER_DEVICE = 0.0003

# The library has no custom types. No attribute is of the type bytes, so quantities and versions are passed as tagged
# bytes, in a canonical form so that equal values compare equal.
_QUANTITY, _VERSION = b"q", b"v"

_DOMAIN = r"""\.(attributes|capacity)\[\s*["']([\w.-]+)["']\s*\]"""
_MISSING_KEY = re.compile(r'Key not found in map : "(.*)"')
_READ = re.compile(rf"\bdevice\b(?:\.driver\b|{_DOMAIN}\.(\w+)\b(?!\s*\())?")


class Selector:
    def __init__(self, expression: str) -> None:
        self._error = None
        self._seconds_left = float(SPARE_SECONDS)
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            self._error = _first_line(error)
        uses = list(_READ.finditer(expression))
        self._reads = None
        """The attributes and capacities that the expression reads, if its text shows that. They key the cache."""
        if all(use[0] != "device" for use in uses):
            self._reads = [(use[1] == "capacity", f"{use[2]}/{use[3]}") for use in uses if use[1]]
        self._results: dict[str, bool | str] = {}

    def selects(self, source: PoolDevice) -> bool:
        """Raises SelectorError."""
        if self._error:
            raise SelectorError(self._error)
        if self._reads is None:
            outcome = self._evaluate(source)
        else:
            seen = [(source.capacity if is_size else source.attributes).get(name) for is_size, name in self._reads]
            key = f"{source.driver}{seen}"
            if key not in self._results:
                if len(self._results) >= MAX_CACHED_RESULTS:
                    self._results.clear()
                self._results[key] = self._evaluate(source)
            outcome = self._results[key]
        if isinstance(outcome, str):
            raise SelectorError(outcome)
        return outcome

    def _evaluate(self, source: PoolDevice) -> bool | str:
        device: dict[str, Any] = {"driver": source.driver, "attributes": {}, "capacity": {}}
        device["allowMultipleAllocations"] = source.listed.allow_multiple_allocations
        try:
            values = [("attributes", name, _value(*typed)) for name, typed in source.attributes.items()]
            values += [("capacity", name, _quantity(size)) for name, size in source.capacity.items()]
        except ValueError as error:
            return str(error)
        for section, name, value in values:
            domain, _, leaf = name.partition("/")
            device[section].setdefault(domain, {})[leaf] = value
        started = time.thread_time()
        result = self._run(device)
        self._seconds_left += SECONDS_PER_DEVICE - (time.thread_time() - started)
        if self._seconds_left < 0:
            self._error = f"it takes longer than Moorage's limit of {SECONDS_PER_DEVICE * 1000:g} ms for a device"
        outcome = result.value()
        if result.type() == cel.Type.ERROR:
            return _first_line(outcome)
        return outcome if isinstance(outcome, bool) else "its result is neither true nor false"

    def _run(self, device: dict[str, Any]) -> Any:
        """In Kubernetes, a domain that the device lacks reads as an empty map.

        The library's maps cannot have a default, so a key that it misses is added as a domain and the program is run
        again. If an attribute was missing instead, it still is.
        """
        while True:
            result = self._program.eval(data={"device": device})
            missing = result.type() == cel.Type.ERROR and _MISSING_KEY.search(result.value())
            sections = [each for each in ("attributes", "capacity") if missing and missing[1] not in device[each]]
            if not (missing and sections):
                return result
            for section in sections:
                device[section][missing[1]] = {}


def _first_line(error: object) -> str:
    return re.sub(r"^[A-Z_]+: (ERROR: <input>:\d+:\d+: )?", "", str(error)).partition("\n")[0][:200]


def _value(kind: str, value: Any) -> Any:
    if kind == "versions":
        return [_version(each) for each in value]
    return _version(value) if kind == "version" else value


def _quantity(text: str) -> bytes:
    return _packed(quantity_value(text))


def _packed(amount: Fraction) -> bytes:
    return _QUANTITY + str(amount).encode()


def _version(text: str, normalize: bool = False) -> bytes:
    if normalize:
        text = re.sub(r"(?<![0-9])0+(?=[0-9])", "", text.removeprefix("v"))
    return _VERSION + str(Version.parse(text, optional_minor_and_patch=normalize).replace(build=None)).encode()


def _unpacked(value: bytes) -> Any:
    text = value[1:].decode()
    return Fraction(text) if value[:1] == _QUANTITY else Version.parse(text)


def _compare(one: bytes, other: bytes) -> int:
    first, second = _unpacked(one), _unpacked(other)
    return int(first > second) - int(first < second)


def _is_integer(value: bytes) -> bool:
    amount: Fraction = _unpacked(value)
    return amount.denominator == 1 and -(2**63) <= amount < 2**63


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("the quantity is not an integer")
    return int(_unpacked(value))


def _test_for(parse: Callable[..., bytes]) -> Callable[..., bool]:
    def can_parse(*arguments: Any) -> bool:
        try:
            return bool(parse(*arguments))
        except ValueError:
            return False

    return can_parse


@cache
def _environment() -> Any:
    types = cel.Type
    packed, text, whole, truth, many = types.BYTES, types.STRING, types.INT, types.BOOL, types.LIST
    # A name that starts with a dot is a method of its first parameter.
    overloads: list[tuple[str, list[Any], Any, Callable[..., Any]]] = [
        ("quantity", [text], packed, _quantity),
        ("isQuantity", [text], truth, _test_for(_quantity)),
        ("semver", [text], packed, _version),
        ("semver", [text, truth], packed, _version),
        ("isSemver", [text], truth, _test_for(_version)),
        ("isSemver", [text, truth], truth, _test_for(_version)),
        (".compareTo", [packed, packed], whole, _compare),
        (".isGreaterThan", [packed, packed], truth, lambda one, other: _compare(one, other) > 0),
        (".isLessThan", [packed, packed], truth, lambda one, other: _compare(one, other) < 0),
        (".add", [packed, packed], packed, lambda one, other: _packed(_unpacked(one) + _unpacked(other))),
        (".add", [packed, whole], packed, lambda one, other: _packed(_unpacked(one) + other)),
        (".sub", [packed, packed], packed, lambda one, other: _packed(_unpacked(one) - _unpacked(other))),
        (".sub", [packed, whole], packed, lambda one, other: _packed(_unpacked(one) - other)),
        (".sign", [packed], whole, lambda one: _compare(one, _quantity("0"))),
        (".isInteger", [packed], truth, _is_integer),
        (".asInteger", [packed], whole, _as_integer),
        (".asApproximateFloat", [packed], types.DOUBLE, lambda one: float(_unpacked(one))),
        (".major", [packed], whole, lambda one: _unpacked(one).major),
        (".minor", [packed], whole, lambda one: _unpacked(one).minor),
        (".patch", [packed], whole, lambda one: _unpacked(one).patch),
        ("sets.contains", [many, many], truth, lambda one, other: all(each in one for each in other)),
        ("sets.intersects", [many, many], truth, lambda one, other: any(each in one for each in other)),
    ]
    by_name: dict[str, list[Any]] = {}
    for number, (name, parameters, result, function) in enumerate(overloads):
        overload = cel.Overload(f"{name}#{number}", result, parameters, is_member=name[0] == ".", impl=function)
        by_name.setdefault(name.removeprefix("."), []).append(overload)
    return cel.NewEnv(
        variables={"device": types.Map(text, types.DYN)},
        functions=[cel.FunctionDecl(name, each) for name, each in by_name.items()],
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
    )

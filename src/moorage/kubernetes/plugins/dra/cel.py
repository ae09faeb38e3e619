"""CEL selectors, with Kubernetes' quantities and versions. The library is large, so import this only when needed."""

import re
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings
from semver import Version

from moorage.kubernetes.api.quantity import quantity_value
from moorage.kubernetes.plugins.dra.offers import Offer
from moorage.model.errors import MoorageError

MAX_VERDICTS = 4096
# The API server bounds the cost of one evaluation, but a cluster has many devices and the scheduler only one thread.
SPARE_SECONDS = 1
SECONDS_PER_DEVICE = 0.0003

# The library has no types of our own making. No attribute is of the type bytes, so quantities and versions travel as
# that, tagged, and in a form in which equal values are equal.
_QUANTITY, _VERSION = b"q", b"v"

_STRING = r"""//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_DOMAIN = r"""\.(attributes|capacity)\[\s*["']([\w.-]+)["']\s*\]"""
_LOOKUP = re.compile(rf"{_STRING}|\bdevice{_DOMAIN}")
_READ = re.compile(rf"\bdevice\b(?:\.driver\b|{_DOMAIN}\.(\w+)\b(?!\s*\())?")


class SelectorError(MoorageError):
    pass


class Selector:
    def __init__(self, expression: str) -> None:
        self._fault = None
        self._seconds_left = float(SPARE_SECONDS)
        try:
            self._program = _environment().compile(_LOOKUP.sub(_with_default, expression))
        except RuntimeError as error:
            self._fault = _first_line(error)
        uses = list(_READ.finditer(expression))
        self._reads = None
        """All that it can see of a device besides its driver, if its text tells. Most then look alike to it."""
        if all(use[0] != "device" for use in uses):
            self._reads = [(use[1] == "capacity", f"{use[2]}/{use[3]}") for use in uses if use[1]]
        self._verdicts: dict[str, bool | str] = {}

    def selects(self, offer: Offer) -> bool:
        """Raises SelectorError."""
        if self._fault:
            raise SelectorError(self._fault)
        if self._reads is None:
            verdict = self._evaluate(offer)
        else:
            seen = [(offer.capacity if is_size else offer.attributes).get(name) for is_size, name in self._reads]
            key = f"{offer.driver}{seen}"
            if key not in self._verdicts:
                if len(self._verdicts) >= MAX_VERDICTS:
                    self._verdicts.clear()
                self._verdicts[key] = self._evaluate(offer)
            verdict = self._verdicts[key]
        if isinstance(verdict, str):
            raise SelectorError(verdict)
        return verdict

    def _evaluate(self, offer: Offer) -> bool | str:
        device: dict[str, Any] = {"driver": offer.driver, "attributes": {}, "capacity": {}}
        device["allowMultipleAllocations"] = offer.listed.allow_multiple_allocations
        try:
            values = [("attributes", name, _value(*typed)) for name, typed in offer.attributes.items()]
            values += [("capacity", name, _quantity(size)) for name, size in offer.capacity.items()]
        except ValueError as error:
            return str(error)
        for section, name, value in values:
            domain, _, leaf = name.partition("/")
            device[section].setdefault(domain, {})[leaf] = value
        started = time.thread_time()
        result = self._program.eval(data={"device": device})
        self._seconds_left += SECONDS_PER_DEVICE - (time.thread_time() - started)
        if self._seconds_left < 0:
            self._fault = f"it takes longer than Moorage's limit of {SECONDS_PER_DEVICE * 1000:g} ms for a device"
        verdict = result.value()
        if result.type() == cel.Type.ERROR:
            return _first_line(verdict)
        return verdict if isinstance(verdict, bool) else "its result is neither true nor false"


@lru_cache(maxsize=1024)
def selector_for(expression: str) -> Selector:
    return Selector(expression)


def _with_default(found: re.Match[str]) -> str:
    """In Kubernetes, a domain that the device lacks is an empty map and no error."""
    return f'dyn(device.{found[1]}[?"{found[2]}"].orValue({{}}))' if found[1] else found[0]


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

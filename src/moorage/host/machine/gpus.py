"""The GPUs that jobs get, their numbers, and the variables that show them to a task."""

from collections.abc import Iterable, Sequence

from moorage.devices.hardware import AMD_GPU
from moorage.model.errors import MoorageError
from moorage.model.quantity import GPU
from moorage.model.topology import Device


class Gpus:
    """One vendor's: NVIDIA's if there are any, since AMD's beside them are usually a CPU's own graphics."""

    def __init__(self, devices: Sequence[Device], runtime_order: Sequence[str]) -> None:
        """`runtime_order` has the addresses of all GPUs that CUDA or ROCm sees, and is empty if that is not known."""
        kinds = {device.resource for device in devices}
        self.resource = AMD_GPU if AMD_GPU in kinds and GPU not in kinds else GPU
        addresses = {device.id: device.address for device in devices if device.resource == self.resource}
        order = runtime_order or sorted(addresses.values())
        self.numbers = {id: order.index(address) for id, address in addresses.items() if address in order}
        """By device id. A GPU that its runtime cannot see has none, and is not given out."""

    def numbers_of(self, devices: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.numbers[device] for device in devices if device in self.numbers)

    def devices_of(self, numbers: Iterable[int]) -> tuple[str, ...]:
        by_number = {number: device for device, number in self.numbers.items()}
        try:
            return tuple(by_number[number] for number in numbers)
        except KeyError as error:
            known = ", ".join(map(str, sorted(by_number))) or "none"
            raise MoorageError(f"there is no GPU {error}; this machine's are: {known}") from None

    def variables(self, own: Sequence[str], visible: Sequence[str]) -> dict[str, str]:
        """Numbers and not UUIDs, which DeepSpeed and vLLM cannot read."""
        numbers = _joined(self.numbers_of(visible))
        variables = {
            "MOORAGE_GPUS": _joined(self.numbers_of(own)),
            "MOORAGE_GPU_UUIDS": _joined(own),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        }
        if self.resource == GPU:
            return variables | {"CUDA_VISIBLE_DEVICES": numbers}
        # HIP counts within what ROCr leaves visible, and reads CUDA's variable as well as its own.
        within = _joined(range(len(visible)))
        return variables | {
            "ROCR_VISIBLE_DEVICES": numbers,
            "HIP_VISIBLE_DEVICES": within,
            "CUDA_VISIBLE_DEVICES": within,
        }


def _joined(values: Iterable[object]) -> str:
    return ",".join(map(str, values))

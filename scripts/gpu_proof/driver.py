"""The few calls of the CUDA driver that torch does not offer. All are for the first device."""

import ctypes
import struct
from typing import Any

_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
_RDMA_WITH_VIRTUAL_MEMORY = 110
_DEVICE = _PINNED = 1
_READ_WRITE = 3


class DriverError(Exception):
    pass


class Driver:
    def __init__(self) -> None:
        try:
            self._library = self._load()
            self.call("cuInit", 0)
        except (OSError, DriverError) as error:
            raise DriverError(
                f"there is no GPU to use: {error}; install NVIDIA's driver and check nvidia-smi, "
                "or give --rehearse to try the proof on host memory"
            ) from error

    @staticmethod
    def _load() -> ctypes.CDLL:
        """kvrack looks for the library under these names, in this order."""
        try:
            return ctypes.CDLL("libcuda.so")
        except OSError:
            return ctypes.CDLL("libcuda.so.1")

    def call(self, name: str, *arguments: Any) -> None:
        words = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
        if status := getattr(self._library, name)(*words):
            raise DriverError(f"{name} failed with error {status}")

    def ask(self, name: str, *arguments: Any) -> int:
        """Calls a function that writes one number to its first argument."""
        answer = ctypes.c_uint64()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer.value

    def check_is_real(self) -> None:
        if hasattr(self._library, "standInReset"):
            raise DriverError(
                "this libcuda is the stand-in of kvrack's tests, which proves nothing; take its "
                "folder off LD_LIBRARY_PATH"
            )

    def facts(self) -> dict[str, str]:
        name, version = ctypes.create_string_buffer(256), self.ask("cuDriverGetVersion")
        self.call("cuDeviceGetName", name, len(name), 0)
        same = self.ask("cuDeviceGetAttribute", _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0)
        return {
            "Device": name.value.decode(),
            "CUDA of the driver": f"{version // 1000}.{version % 1000 // 10}",
            "`cuMemcpyBatchAsync`": "yes" if hasattr(self._library, "cuMemcpyBatchAsync") else "no",
            "`CanUseHostPointerForRegisteredMem`": str(same),
        }


class MappedRange:
    """Device memory behind a part of a reservation. `torch.as_tensor` makes a tensor of it."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }


def map_with_gaps(driver: Driver, count: int, size: int) -> list[MappedRange]:
    """Ranges of at least `size` bytes, each followed by as many unmapped addresses, as in vLLM."""
    has_rdma = driver.ask("cuDeviceGetAttribute", _RDMA_WITH_VIRTUAL_MEMORY, 0)
    # A CUmemAllocationProp and a CUmemAccessDesc.
    properties = struct.pack("=4iQ2B6x", _PINNED, 0, _DEVICE, 0, 0, 0, has_rdma)
    access = struct.pack("=3i", _DEVICE, 0, _READ_WRITE)
    granule = driver.ask("cuMemGetAllocationGranularity", properties, 0)
    size = -(-size // granule) * granule
    start = driver.ask("cuMemAddressReserve", 2 * count * size, granule, 0, 0)
    ranges = [MappedRange(start + 2 * number * size, size) for number in range(count)]
    for mapped in ranges:
        handle = driver.ask("cuMemCreate", size, properties, 0)
        driver.call("cuMemMap", mapped.address, size, 0, handle, 0)
        driver.call("cuMemRelease", handle)
        driver.call("cuMemSetAccess", mapped.address, size, access, 1)
    return ranges

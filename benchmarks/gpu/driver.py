"""The CUDA driver through ctypes. As a program, names the first GPU, or fails saying why not."""

import ctypes
import sys

from benchmarks.runner.process import BenchError


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            self.call("cuInit", 0)
            self._device = ctypes.c_int()
            self.call("cuDeviceGet", ctypes.byref(self._device), 0)
        except (OSError, RuntimeError) as error:
            raise BenchError(f"this machine has no GPU to use: {error}") from None
        self.is_fake = hasattr(self._library, "fake_cuda_set")

    def call(self, name: str, *arguments: object) -> None:
        if result := self._library[name](*arguments):
            text = ctypes.c_char_p(b"an unknown error")
            self._library.cuGetErrorName(result, ctypes.byref(text))
            raise RuntimeError(f"{name} gave {(text.value or b'an unknown error').decode()}")

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode()

    def sm_count(self) -> int:
        count, attribute = ctypes.c_int(), 16
        self.call("cuDeviceGetAttribute", ctypes.byref(count), attribute, self._device)
        return count.value

    def enter_context(self) -> None:
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self.call("cuCtxSetCurrent", context)


def main() -> None:
    try:
        driver = Driver()
    except BenchError as error:
        sys.exit(str(error))
    if driver.is_fake:
        sys.exit("this machine has no GPU to use: libcuda.so.1 is the tests' fake driver")
    print(driver.name())


if __name__ == "__main__":
    main()

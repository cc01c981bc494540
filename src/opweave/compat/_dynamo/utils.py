"""`torch._dynamo.utils`."""


def is_compile_supported(device_type: str) -> bool:
    return device_type == "cpu"

"""Communication between processes, which opweave does not offer."""


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False

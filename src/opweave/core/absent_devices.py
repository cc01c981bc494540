"""The answers that `cuda`, `xpu` and `mps` share: there is no such hardware."""


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def is_initialized() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def manual_seed(seed: int) -> None:
    """Seed every device's generator, of which there are none."""


manual_seed_all = manual_seed


def empty_cache() -> None:
    """Release cached device memory, of which there is none."""


def memory_allocated(device: object = None) -> int:
    return 0


max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated


def reset_peak_memory_stats(device: object = None) -> None:
    """Forget the peak use of device memory, which is always 0."""


reset_max_memory_allocated = reset_peak_memory_stats


def memory_stats(device: object = None) -> dict[str, int]:
    return {}


def get_rng_state_all() -> list[object]:
    return []


def set_rng_state_all(new_states: object) -> None:
    """Restore every device's generator, of which there are none."""

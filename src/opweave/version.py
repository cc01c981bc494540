"""opweave's own version, and the PyTorch release whose interface it offers."""

opweave = "0.1.0"
__version__ = f"2.13.0+opweave.{opweave}"

cuda: str | None = None
hip: str | None = None
xpu: str | None = None
debug = False

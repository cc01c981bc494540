"""Damaged checkpoints, in both formats. Each must load soundly or be refused in words."""

from __future__ import annotations

import io
import os
import pickle
import pickletools
import struct
import tempfile
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import opweave as torch
from opweave.serialization import allowed
from tools.fuzz.operators import check_tensor
from tools.fuzz.supervision import Case
from tools.fuzz.values import EXTREMES, INTEGERS

# What `load` documents for a bad file. An unsupported one gets a `NotImplementedError`.
REFUSALS = (pickle.UnpicklingError, RuntimeError, EOFError)
_SAVED = Path(__file__).parents[2] / "tests" / "serialization" / "files"
_NUMBERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_NAMES = [f"c{module}\n{name}\n".encode() for module, name in allowed.BUILT_IN]
_VALUES = [
    pickle.dumps(value, 2)[2:-1].removesuffix(b"q\0")
    for value in (None, True, -1, 1.5, "", "0", "meta", "cuda:0", (), (1,), (2**62, 4), [], {})
]
_OPCODES = [each.code.encode("latin1") for each in pickletools.opcodes]


def _objects() -> list[Any]:
    grid, tagged = torch.arange(12.0).view(3, 4), torch.ones(2, dtype=torch.bfloat16)
    tagged.note = "text"
    scales, zeros = torch.tensor([0.5, 0.25, 1.0]), torch.tensor([0, 1, 2])
    return [
        grid,
        OrderedDict(weight=torch.nn.Parameter(grid), view=grid.t()[1:], wide=grid[0].expand(2, 4)),
        [tagged, torch.zeros(0, 2, dtype=torch.int64), torch.empty(2, device="meta")],
        (torch.ones(2, dtype=torch.uint16), torch.ones(2, dtype=torch.complex64), grid.shape),
        {"array": np.ones((2, 2), "f4"), "number": np.int16(3), "set": {1}, "bytes": b"\xff"},
        [torch.device("cpu"), torch.float16, torch.strided, Counter("ab"), 1j, bytearray(2)],
        torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8),
        torch.quantize_per_channel(grid, scales, zeros, 0, torch.quint8),
    ]


def _saved(value: Any, **options: Any) -> bytes:
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def _spoiled_bytes(data: bytes, rng: Random) -> bytes:
    place, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 4, 8))
    number = rng.choice((*INTEGERS, *EXTREMES)) % (1 << 8 * length)
    match rng.randrange(8):
        case 0:
            return data[:place]
        case 1:
            return data[:place] + data[place + length :]
        case 2:
            return data[:place] + rng.randbytes(length) + data[place:]
        case 3 | 4:
            return data[:place] + rng.randbytes(length) + data[place + length :]
    return data[:place] + number.to_bytes(length, "little") + data[place + length :]


def _instructions(data: bytes) -> tuple[list[tuple[str, bytes]], bytes]:
    """The named instructions of the pickles that start `data`, and what follows them."""
    file, starts, end = io.BytesIO(data), [], 0
    while data[end : end + 1] == pickle.PROTO and len(starts) < 5:
        starts.append([(opcode.name, place) for opcode, _, place in pickletools.genops(file)])
        end = file.tell()
    names, places = zip(*(each for part in starts for each in part), strict=True)
    pieces = [data[start:stop] for start, stop in zip(places, (*places[1:], end), strict=True)]
    return list(zip(names, pieces, strict=True)), data[end:]


def _spoiled_pickle(instructions: list[tuple[str, bytes]], rng: Random) -> bytes:
    # Frames are optional, and any edit would make their lengths wrong.
    names, pieces = map(list, zip(*(x for x in instructions if x[0] != "FRAME"), strict=True))

    def any_of(wanted: set[str]) -> int:
        return rng.choice([i for i, name in enumerate(names) if name in wanted] or [0])

    for _ in range(rng.choice((1, 1, 2, 3))):
        place = rng.randrange(len(pieces))
        match rng.randrange(9):
            case 0 | 1 | 2:
                number = rng.choice(rng.choice((INTEGERS, EXTREMES)))
                pieces[any_of(_NUMBERS)] = pickle.dumps(number, 2)[2:-1]
            case 3:
                pieces[any_of({"GLOBAL"})] = rng.choice(_NAMES)
            case 4 | 5:  # another value in the place of whatever was just built
                earlier = pickle.BINGET + bytes([rng.randrange(24)])
                pieces[place] += pickle.POP + rng.choice((rng.choice(_VALUES), earlier))
            case 6:
                pieces[place] = rng.choice((b"", pieces[place] * 2, rng.choice(pieces)))
            case 7:
                pieces[place] += rng.choice(_OPCODES)
            case _:
                pieces[place] = _spoiled_bytes(pieces[place], rng)
    return b"".join(pieces)


class _Original:
    def __init__(self, data: bytes) -> None:
        self.data, self.records = data, {}
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                self.records = {name: archive.read(name) for name in archive.namelist()}
            (self.pickle_name,) = (name for name in self.records if name.endswith("/data.pkl"))
            data = self.records[self.pickle_name]
        self.instructions, self.rest = _instructions(data)

    def spoiled(self, rng: Random) -> bytes:
        choice = rng.random()
        if choice < 0.1 or (choice < 0.3 and not self.records):
            return _spoiled_bytes(self.data, rng)
        if not self.records:
            return _spoiled_pickle(self.instructions, rng) + self.rest
        records, name = dict(self.records), rng.choice(list(self.records))
        if choice > 0.4:
            records[self.pickle_name] = _spoiled_pickle(self.instructions, rng)
        elif choice > 0.3:
            records[name] = _spoiled_bytes(records[name], rng)
        if rng.random() < 0.1:
            records[self.pickle_name.replace("data.pkl", "byteorder")] = b"big"
        method = zipfile.ZIP_DEFLATED if rng.random() < 0.2 else zipfile.ZIP_STORED
        with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
            for name, data in records.items():
                archive.writestr(zipfile.ZipInfo(name), data, method)
        data = file.getvalue()
        if choice <= 0.3:  # the directory, which is checked by no checksum
            (start,) = struct.unpack("<I", data[-6:-2])
            return data[:start] + _spoiled_bytes(data[start:], rng)
        return data


def _check(value: Any, seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        check_tensor(value)
        if value.numel() < 1000 and not value.is_meta:
            (value.dequantize() if value.is_quantized else value.detach()).clone()
    elif isinstance(value, np.ndarray):
        value.tobytes()
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, seen)


def _load(data: bytes, is_mapped: bool, map_location: str | None) -> bool:
    try:
        if is_mapped:
            with tempfile.TemporaryDirectory() as folder:
                Path(path := os.path.join(folder, "case.pt")).write_bytes(data)
                loaded = torch.load(path, map_location, mmap=True)
        else:
            loaded = torch.load(io.BytesIO(data), map_location)
    except RecursionError:
        raise
    except REFUSALS:
        return False
    _check(loaded, set())
    return True


class CheckpointFuzzer:
    """Only the default reader is fuzzed: with `weights_only=False` a file may run anything."""

    def __init__(self, seed: int) -> None:
        forms = [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
        files = [_saved(value, **options) for value in _objects() for options in forms]
        files += [path.read_bytes() for path in sorted(_SAVED.glob("*.pt"))]
        self.seed, self.originals = seed, [_Original(data) for data in files]

    def case(self, number: int) -> Case:
        rng = Random(f"{self.seed} {number}")
        data = rng.choice(self.originals).spoiled(rng)
        options = (rng.random() < 0.1, rng.choice((None, None, None, "cpu", "meta")))
        return Case(lambda: _load(data, *options), lambda: f"{options} {len(data)} bytes")

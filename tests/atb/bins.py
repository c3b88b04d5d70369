"""Writing and reading ATB's .bin files without tensortap."""

import csv
from pathlib import Path

import numpy as np
import openpyxl

DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "int64": 9}
NZ = 29


def record(array, *, stored=True, **keys):
    payload = array.tobytes() if stored else b""
    lines = {"$Version": "1.0", "$Object.Count": int(stored), "$Object.Length": len(payload), "format": 2}
    lines |= {"dtype": DTYPES[array.dtype.name], "dims": ",".join(map(str, array.shape))}
    lines |= keys
    lines |= {"$Object.data": f"0,{len(payload)}"} if stored else {}
    return "".join(f"{key}={value}\n" for key, value in lines.items()).encode() + b"$End=1\n" + payload


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else record(content))
    return path


def operation(folder, inputs, outputs):
    for stem, arrays in [("before/intensor", inputs), ("after/outtensor", outputs)]:
        for index, array in enumerate(arrays):
            put(f"{folder}/{stem}{index}.bin", array)


def read(path):
    """The array, and its format's number."""
    head, data = Path(path).read_bytes().split(b"$End=1\n", 1)
    keys = dict(line.split("=") for line in head.decode().splitlines())
    dtype = next(name for name, number in DTYPES.items() if number == int(keys["dtype"]))
    return np.frombuffer(data, dtype).reshape([int(length) for length in keys["dims"].split(",")]), int(keys["format"])


def tiled(matrix):
    """As FRACTAL_NZ, padded with zeros."""
    group = 32 // matrix.itemsize
    padded = np.pad(matrix, [(0, -matrix.shape[0] % 16), (0, -matrix.shape[1] % group)])
    return record(padded.reshape(1, len(padded), -1, group).transpose(0, 2, 1, 3), format=NZ)


def normal(*shape, seed=0, dtype="float16"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def compare(cli, target, golden, *flags, status=None):
    return cli("llm", "compare", "-mp", target, "-gp", golden, "--json", *flags, status=status).answer


def report_rows(answer):
    (report,) = answer["reports"]
    with Path(report).open() as file:
        return list(csv.DictReader(file))


def workbook(folder):
    (path,) = Path(folder).glob("*.xlsx")
    header, *rows = openpyxl.load_workbook(path, read_only=True).active.values
    return path.name[: -len("20250101000000.xlsx")], header, {row[0]: row for row in rows}

"""Input past each limit in docs/input.md is refused by name, under a cap on memory that it would otherwise break."""

import json
import os
import resource
import struct
import zipfile
import zlib
from pathlib import Path

import pytest

UNIT = "dump/step0/rank0"
HEADER = bytes(11)
END = b"\x0b"
TENSOR = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1.0, "Min": 0.0}


@pytest.fixture
def capped(cli):
    """All that a command says."""

    def run(*arguments, status=2, mebibytes=300):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (mebibytes << 20,) * 2)

        done = cli(*arguments, status=status, preexec_fn=cap, env={**os.environ, "RAYON_NUM_THREADS": "2"})
        return done.stdout + done.stderr

    return run


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def log(*entries):
    framed = (struct.pack("<II", len(body), zlib.crc32(body)) + body for body in (HEADER, *entries))
    return b"TENSRTAP\x01\0\0\0" + b"".join(framed)


def call(number, parent=0, stack=0, name=0):
    return b"\x05" + varint(number) + varint(parent) + bytes([0, 2, 0, name, 0, 0]) + varint(stack) + b"\0\0\0\x01"


def tensor(shape, payload=b"\0"):
    """Of bytes, as an output of a call of its own."""
    content = b"\x03\x01" + varint(len(shape)) + b"".join(map(varint, shape)) + bytes(32 + 6) + payload
    return content, call(1), b"\x06\x01\x01\x03" + bytes(6)


def zeros_packed(blocks, claimed):
    """A zstd frame that has 4 bytes for each 128 KiB."""
    size = b"\0\x38" if claimed is None else b"\xc0\x38" + struct.pack("<Q", claimed)
    block = (128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"
    return b"\x28\xb5\x2f\xfd" + size + block * blocks + b"\x01\0\0"


def pt(pickle):
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle)
        archive.writestr("x/data/0", bytes(4))
    return "x.pt"


def test_entry_that_claims_too_much(capped):
    put(f"{UNIT}/records.ttlog", log() + b"\xff" * 16)
    assert "claims 4294967295 bytes, and the limit is 64 MiB" in capped("show", "dump")


def test_calls_nested_too_deep(capped):
    put(f"{UNIT}/records.ttlog", log(*(call(number + 1, number) for number in range(512)), END))
    assert "512 records, complete" in capped("show", "dump", status=0)
    assert "identical" not in capped("compare", "dump", "dump", status=3)
    put(f"{UNIT}/records.ttlog", log(*(call(number + 1, number) for number in range(5000)), END))
    assert "calls nest over 512 deep" in capped("show", "dump")


def test_endless_stack_loses_its_outer_frames(capped):
    frames = (b"\x02" + varint(number + 1) + varint(number) + bytes(5) for number in range(3 * 4096))
    put(f"{UNIT}/records.ttlog", log(*frames, call(1, stack=3 * 4096), END))
    assert len(json.loads(capped("show", "dump", "--json", status=0))["units"][0]["records"][0]["stack"]) == 4096


def test_long_names_are_shortened_and_stay_apart(capped):
    texts = (bytes([1, number]) + varint((1 << 20) + 1) + b"n" * (1 << 20) + b"%d" % number for number in (1, 2))
    put(f"{UNIT}/records.ttlog", log(*texts, *(call(number + 1, name=1 + number % 2) for number in range(500)), END))
    names = {each["name"] for each in json.loads(capped("show", "dump", "--json", status=0))["units"][0]["records"]}
    assert len(names) == 2 and max(map(len, names)) < 1100


@pytest.mark.parametrize(("shape", "said"), [([1] * 65, "the limit is 64"), ([2**40, 0, 2**40], "the limit is 2^48")])
def test_shape_beyond_the_limit_is_not_read_and_is_no_pass(capped, shape, said):
    put(f"{UNIT}/records.ttlog", log(*tensor(shape), END))
    put("theirs/dump.json", json.dumps({"data": {"Torch.f.0.forward": {"output": [TENSOR | {"shape": shape}]}}}))
    for dump in ("dump", "theirs"):
        assert said in capped("show", dump, status=0)
        capped("compare", dump, dump, status=3)


@pytest.mark.parametrize(("claimed", "said"), [(1 << 35, "would unpack to 34359738368"), (None, "unpacked size")])
def test_packed_bombs(capped, claimed, said):
    bomb = zeros_packed(1 << 18, claimed)
    put("log/records.ttlog.zst", bomb)
    assert said in capped("show", "log")
    digest = bytes(16)
    put(f"{UNIT}/records.ttlog", log(b"\x04" + digest + b"\0\0\0\x01", *tensor([1], b"\x01" + digest + b"\0"), END))
    put(f"{UNIT}/tensors-0-0.safetensors.zst", bomb)
    refusal = capped("export", "dump", "-o", "out")
    assert said in refusal and "zstd -d" in refusal


def test_many_missing_segments_make_one_line(capped):
    def stored(number):
        digest = number.to_bytes(16, "little")
        return b"\x04" + digest + b"\0" + varint(number) + b"\0\x01", tensor([1], b"\x01" + digest + b"\0")[0]

    put(f"{UNIT}/records.ttlog", log(*(entry for number in range(2000) for entry in stored(number)), END))
    assert "tensors-0-0.safetensors: it is missing; 1999 more files" in capped("show", "dump")


def test_long_key_over_many_leaves(capped):
    put("dump.json", json.dumps({"data": {"Torch.f.0.forward": {"output": {"k" * 100_000: [0] * 20_000}}}}))
    assert "a name of more than 1024 bytes" in capped("show", "dump.json")
    tree = {"actor_rollout_ref": {"k" * 100_000: dict.fromkeys(map(str, range(20_000)), 0)}}
    assert "the limit is 1024" in capped("config_check", "-vv", put("run.log", repr(tree)))
    rules = json.dumps({"k" * 600: {"k" * 600: 0}})
    assert "the limit is 1024" in capped("config_check", "-vv", put("rules", rules), "run.log")


SHARED = b"N" + b"q\x00" + b"".join(b"(" + b"h\x00" * 200 + b"tq\x00" for _ in range(6))
BROADCAST = b"ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\nU\x010tQK\x00J\0\0\0\x40\x85K\x00\x85tR"


@pytest.mark.parametrize(
    ("pickle", "said"),
    [
        (b"N" + b"\x85" * 10_000, "nest more than 128 deep"),
        (SHARED.replace(b"N", b"\x88"), "repeated beyond the limit"),
        (b"(c" + b"numpy" * 20_000 + b"\nf\n)Rq\x00" + b"h\x00" * 20_000 + b"t", "repeated beyond the limit"),
        (b"(" + BROADCAST + b"q\x00" + b"h\x00" * 1000 + b"t", "shared or broadcast to 4299262263296"),
    ],
    ids=["deep", "shared", "long name", "broadcast"],
)
def test_pickles(capped, pickle, said):
    assert said in capped("show", pt(pickle + b"."))


def test_pickle_of_too_many_objects(capped):
    assert "more objects than the limit" in capped("show", pt(b"N" * (9 << 20) + b"."), mebibytes=2000)


def test_headers_that_claim_too_much(capped):
    for header, said in [
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff", "claims 4294967295 bytes"),
        (b"\x93NUMPY\x01\0\x28\x23" + b"{'descr':" + b"[" * 8990 + b"}", "header is corrupt"),
        (b"\xff" * 7 + b"\x7f{}", "header too large"),
        (b"$Version=1.0\n$Object.Length=99999999999\n$End=1\n", "it has 0 of its 99999999999 bytes"),
        (b"$Version=1.0\n" + b"a=b\n" * 2000, "header is cut short or corrupt"),
    ]:
        assert said in capped("show", put("x", header))


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("x/collector.json", ["show", "x"], "256 MiB"),
        ("x/statistic.csv", ["show", "x"], "256 MiB"),
        ("x/model.safetensors.index.json", ["show", "x"], "256 MiB"),
        ("x", ["dump", "--config", "x", "--", "true"], "16 MiB"),
        ("x", ["compare", "a", "b", "-cm", "x"], "16 MiB"),
        ("x", ["config_check", "-vv", "x", "log"], "16 MiB"),
    ],
)
def test_huge_text_file(capped, name, given, said):
    os.truncate(put(name, b""), 2 << 30)
    assert f"larger than the limit of {said}" in capped(*given)


def test_deep_nesting_in_text(capped):
    deep = '{"a":' * 100_000
    assert "recursion limit" in capped("dump", "--config", put("x", deep), "--", "true")
    assert "recursion limit" in capped("show", put("dump.json", '{"data":' + deep))
    assert "more than 64 deep" in capped("config_check", "-vv", put("log", '{"actor_rollout_ref":' + deep[:5000]))
    assert "depth" in capped("config_check", "-vv", put("x", "".join(" " * n + "a:\n" for n in range(999))), "log")


def test_yaml_aliases_that_multiply(capped):
    levels = "".join(f"k{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(10))
    assert "100001 > 100000" in capped("config_check", "-vv", put("x", f"k0: &a0 [1]\n{levels}"), "log")
    long = f"a: &a {'x' * (1 << 20)}\nb: [{'*a, ' * 99}*a]\n" + "".join(f"c{n}: &c{n} [*a]\n" for n in range(900))
    assert "too large" in capped("config_check", "-vv", put("x", long), "log")


def test_too_many_rules(capped):
    rules = "".join(f"k{number}: 1\n" for number in range(10_001))
    assert "the limit is 10000" in capped("config_check", "-vv", put("rules", rules), "log")


def test_unknown_config_key_of_megabytes(capped):
    capped("dump", "--config", put("x", json.dumps({"dump_path": "dump", "k" * (4 << 20): 1})), "--", "true", status=0)


def test_export_does_not_fill_a_list_up_to_a_far_position(capped):
    nested = TENSOR
    for _ in range(30):
        nested = {"65000": nested}
    put("dump.json", json.dumps({"data": {"Torch.f.0.forward": {"output": [nested] * 50}}}))
    capped("export", "dump.json", "-o", "out", "--format", "msprobe", status=0)
    assert Path("out/step0/rank0/dump.json").stat().st_size < 100_000

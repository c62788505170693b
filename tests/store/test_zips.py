"""Our zip reader against zipfile, whether a wheel is read from the disk or inflated as it arrives."""

import hashlib
import io
import random
import zipfile
from contextlib import closing

import pytest

from gpulock.base.errors import GpulockError
from gpulock.store.wheels import StreamedWheel, unpack_wheel
from gpulock.store.zips import member_bytes, read_directory
from tests.store.test_wheels import read_all, zipped

LIBRARY = bytes(range(256)) * 5000
FILES = {"p/a.py": b"a = 1", "p/bin/tool": LIBRARY, "p/é.py": b"", "p/b.so": LIBRARY[::-1], "p/c.py": b"c = 1" * 99}
FILES |= {"p-1.dist-info/METADATA": b"Name: p\n"}


class Pipe(io.BytesIO):
    """zipfile can't go back to a header here, so it puts each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


def written(files, method=zipfile.ZIP_DEFLATED, wide=False, buffer=io.BytesIO, comment=b""):
    with zipfile.ZipFile(file := buffer(), "w") as archive:
        archive.comment = comment
        for name, data in files.items():
            info = zipfile.ZipInfo(name)
            info.compress_type, info.external_attr = method, (0o755 if "bin/" in name else 0o644) << 16
            info.extra = b"UT\1\0\0" * (len(name) % 2)
            with archive.open(info, "w", force_zip64=wide) as member:
                member.write(data)
    return file.getvalue()


def test_the_directory_is_read_as_zipfile_reads_it(monkeypatch):
    rng = random.Random(3)
    for _ in range(200):
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit := rng.choice((40, 2**31 - 1)))
        names = ("".join(rng.choices("aé/-", k=rng.randint(1, 6))) + "x" for _ in range(rng.randint(0, 5)))
        files = {name: rng.randbytes(rng.choice((0, 30, 90))) for name in names}
        method = rng.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA))
        data = written(files, method, limit == 40, rng.choice((io.BytesIO, Pipe)), rng.choice((b"", b"signed")))
        file = io.BytesIO(rng.choice((b"", b"#!/bin/sh\n")) + data)
        ours, theirs = read_directory(file), zipfile.ZipFile(file).infolist()
        assert [(each.offset, each.size, each.mode) for each in ours] == [
            (each.header_offset, each.file_size, each.external_attr >> 16) for each in theirs
        ]
        assert {entry.name: member_bytes(file, entry) for entry in ours} == files
        for part in ("a", "é/", "-x", "PK", "absent"):
            assert read_directory(file, part.encode()) == [each for each in ours if part in each.name]


@pytest.fixture
def arrive(cache):
    def run(data, rng, after=b""):
        """The wheel, and how many members were inflated early. `after` is a download that was given up."""
        with cache.staging() as folder:
            with closing(StreamedWheel(folder, len(data))) as arriving:
                for attempt in (after, data):
                    arriving.start()
                    stream = io.BytesIO(attempt)
                    while piece := stream.read(rng.choice((1, 7, 40, 500, 300_000))):
                        arriving.write(piece)
            assert arriving.path.stat().st_size == len(data)
            sha256 = hashlib.sha256(data).hexdigest()
            return unpack_wheel(cache, arriving.path, sha256, "p.whl", arriving.members), len(arriving.members)

    return run


@pytest.mark.parametrize(
    ("data", "early"),
    [
        (written(FILES), 2),
        (written(FILES, zipfile.ZIP_STORED), 2),
        (written(FILES, wide=True), 2),
        (written(FILES, buffer=Pipe), 0),
        (b"#!/bin/sh\n" + written(FILES), 0),
    ],
    ids=["deflated", "stored", "zip64", "sizes-follow", "prefixed"],
)
def test_a_wheel_is_the_same_however_it_arrives(arrive, cache, data, early):
    for seed in range(8):
        rng = random.Random(seed)
        wheel, inflated = arrive(data, rng, after=data[: rng.randrange(len(data))])
        assert (read_all(wheel), inflated) == (FILES, early) and wheel.is_intact()
        large = [member for member in wheel.members if member.size == len(LIBRARY)]
        assert [wheel.large_file(member).stat().st_mode & 0o700 for member in large] == [0o500, 0o400]
        cache.discard(wheel.folder)


def test_a_damaged_wheel_is_refused_or_read_rightly_as_it_arrives(arrive):
    rng, whole, refused = random.Random(4), written(FILES), 0
    headers = [info.header_offset for info in zipfile.ZipFile(io.BytesIO(whole)).infolist()]
    for _ in range(150):
        data = bytearray(whole)
        data[rng.choice((rng.choice(headers) + rng.randrange(44), -rng.randrange(1, 400)))] = rng.randrange(256)
        try:
            assert read_all(arrive(bytes(data), rng)[0]).items() <= FILES.items()
        except GpulockError:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("stated", [2 << 20, 600 * 10**6])
def test_no_more_is_inflated_early_than_a_header_states_and_the_limit_allows(tmp_path, stated):
    data = bytearray(zipped({"p/zeros": bytes(9 << 20)}))
    data[22:26] = stated.to_bytes(4, "little")
    with closing(StreamedWheel(tmp_path, len(data))) as arriving:
        arriving.start()
        arriving.write(bytes(data))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= len(data) + (2 << 20)

"""No page of a file has two writers at once, as NFS needs. The writes are recorded, on a local disk."""

import collections
import fcntl
import mmap
import os

import h5py
import ml_dtypes
import numpy as np
import pytest
from files import assert_holds, assert_same_bits, on_first
from owner_map import numbered
from random_tensors import sampled, spread
from safetensors import numpy as library

import hpcparallel as hp
from hpcparallel.storage import checksums
from hpcparallel.storage.batching import rounds
from hpcparallel.storage.formats import safetensors

pytestmark = pytest.mark.mpi(min_size=2)


class Recorder:
    """Notes each page that this rank writes."""

    def __init__(self, world, monkeypatch):
        self.world, self.pages = world, set()
        pwrite = os.pwrite

        def record(fd, data, offset):
            count, path = pwrite(fd, data, offset), os.readlink(f"/proc/self/fd/{fd}")
            touched = range(offset // mmap.PAGESIZE, -(-(offset + count) // mmap.PAGESIZE))
            can_read = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            self.pages.update((path, page, can_read) for page in touched)
            return count

        monkeypatch.setattr(os, "pwrite", record)
        monkeypatch.setattr(checksums, "BLOCK_BYTES", 5000)

    def writers(self):
        """Return the ranks that wrote each page since the last call."""
        writers, readers = collections.defaultdict(set), collections.defaultdict(set)
        for rank, pages in enumerate(self.world.comm.allgather(self.pages)):
            for path, page, can_read in pages:
                writers[path, page].add(rank)
                readers[path] |= {rank} if can_read else set()
        assert all(len(ranks) <= 1 for ranks in readers.values()), "only a file's keeper opens it to read too"
        self.pages = set()
        return writers

    def assert_one_writer_each(self):
        writers = self.writers()
        assert {page: ranks for page, ranks in writers.items() if len(ranks) > 1} == {}
        return set().union(*writers.values())


@pytest.fixture
def recorder(world, monkeypatch):
    return Recorder(world, monkeypatch)


def noise(rng, shape):
    """Return random values, which still fill pages when compressed."""
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 1 << 20, shape).astype("i4")


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}, {"wait": False}, {"max_buffer": 50_000}])
def test_save(world, shared_path, recorder, monkeypatch, options):
    path, ranks = shared_path / "a.h5", set()
    for rng in sampled(8):
        monkeypatch.setattr(rounds, "FEW_RANKS", rng.choice((0, 16)))
        shapes = {"u": (rng.randint(200, 400), 131), "few": (3,), "wide": (3, 9001), "none": (0, 4)}
        wholes = {name: noise(rng, shape) for name, shape in shapes.items()}
        tensors = {name: spread(rng, whole, world) for name, whole in wholes.items()}
        if pending := hp.save(path, tensors | {"same": wholes["u"]}, **options):
            pending.wait()
        ranks |= recorder.assert_one_writer_each()
        with h5py.File(path) as file:
            for name, whole in wholes.items():
                assert_same_bits(file[name][...], whole)
        assert_holds(hp.load(path, "u"), wholes["u"])
    assert len(ranks) == world.size


def test_npy(world, shared_path, recorder):
    for rng in sampled(6):
        whole = noise(rng, (rng.randint(50, 400), 131))
        hp.save(shared_path / "a.npy", spread(rng, whole, world))
        recorder.assert_one_writer_each()
        assert_same_bits(np.load(shared_path / "a.npy"), whole)


@pytest.mark.parametrize("name", ["a.h5", "a.npy"])
def test_create_in_frames(world, shared_path, recorder, name):
    for rng in sampled(5):
        whole = noise(rng, (9, rng.randint(1, 90), 131))
        with hp.create(shared_path / name, "u", whole.shape, "i4") as file:
            for frame in rng.sample(range(9), 9):
                file.write(spread(rng, whole[frame : frame + 1], world), at=frame)
        recorder.assert_one_writer_each()
        assert_holds(hp.load(shared_path / name, "u"), whole)


def test_on_several_nodes_all_sync_before_a_page_changes_its_writer(
    world, shared_path, recorder, monkeypatch
):
    whole, fsync, before_sync = numbered((300, 200)), os.fsync, []

    def sync(fd):
        fsync(fd)
        before_sync.append(recorder.pages)
        recorder.pages = set()

    monkeypatch.setattr(world.context.node, "ranks", (world.rank,))
    monkeypatch.setattr(os, "fsync", sync)
    with hp.create(shared_path / "a.h5", "u", whole.shape, whole.dtype) as file:
        for start, ranks in ((0, range(world.size)), (100, range(world.size)[::-1])):
            rows = hp.Layout(hp.Mesh({"x": world.size}, ranks=ranks), "x")
            file.write(hp.distribute(whole[:, start : start + 100], rows), at=(0, start))
    first, second = before_sync[:2]
    for recorder.pages in (first, second):
        recorder.assert_one_writer_each()
    recorder.pages = first | second
    assert max(map(len, recorder.writers().values())) == 2
    assert_holds(hp.load(shared_path / "a.h5", "u"), whole)


@pytest.mark.parametrize("suffix", [".safetensors", ".h5"])
def test_resharding(world, shared_path, recorder, suffix):
    wholes = {f"w{n}": numbered((6 * n + 2, 1002)).astype("f4") for n in range(12)}
    on_first(world, lambda: library.save_file(wholes, shared_path / "in.safetensors"))
    (rules := shared_path / f"rules{world.rank}.toml").write_text('[[rule]]\nnames = "*"\nlayout = "-,tp"')
    dst, options = shared_path / f"{{tp}}{suffix}", {"progress": False, "max_buffer": 100_000}
    hp.reshard(shared_path / "in.safetensors", dst, dst_mesh={"tp": 2}, dst_rules=rules, **options)
    assert len(recorder.assert_one_writer_each()) == world.size
    for name, whole in wholes.items():
        for part, shard in enumerate(np.split(whole, 2, 1)):
            assert_holds(hp.load(str(dst).format(tp=part), name), shard)


def test_resharding_values_that_share_bytes(world, shared_path, recorder):
    def write():
        dtype = np.dtype(ml_dtypes.float6_e2m3fn)
        header, _, size = safetensors.lay_out([(f"w{n}", (44, 333), dtype) for n in range(7)], {})
        (shared_path / "in.safetensors").write_bytes(
            header + np.random.default_rng(0).bytes(size - len(header))
        )

    on_first(world, write)
    hp.reshard(
        shared_path / "in.safetensors", shared_path / "out.safetensors", max_buffer=4100, progress=False
    )
    recorder.assert_one_writer_each()
    data = [(shared_path / f"{name}.safetensors").read_bytes()[-7 * 10989 :] for name in ("in", "out")]
    assert data[0] == data[1]

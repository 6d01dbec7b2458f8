import h5py
import numpy as np
import pytest
from files import assert_holds, flip_byte, on_first, random_region
from owner_map import numbered, random_layout
from random_tensors import seeded

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage import checksums
from hpcparallel.storage.formats.hdf5.reader import Hdf5Reader

pytestmark = pytest.mark.mpi

WHOLE = numbered((23, 17, 11)).astype(">f4")


def write_with_h5py(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["plain"] = WHOLE
        file.create_dataset("deep/chunked", data=WHOLE, chunks=(5, 4, 3))
        file.create_dataset("deep/packed", data=WHOLE, chunks=(7, 17, 2), compression="gzip", fletcher32=True)
        file["soft"] = h5py.SoftLink("/deep/packed")
        file["broken"] = h5py.SoftLink("/nowhere")
        file["x"] = np.arange(23)
        file["x"].make_scale()
        file["plain"].dims[0].attach_scale(file["x"])
        file["plain"].attrs["unit"] = "K"
        file["circle"] = h5py.SoftLink("/circle")
        file["größe".encode("latin-1")] = WHOLE
        file.attrs["größe".encode("latin-1")] = 3
        file["external"] = h5py.ExternalLink(path.name, "/plain")
        file["words"] = ["one", "three"]
        file.create_dataset("vectors", (5,), ("i8", (3,)))[...] = numbered((5, 3))
        file.create_dataset("unwritten", (4, 3), "i2", chunks=(2, 2), fillvalue=7)
        file.create_dataset("unknown", (4,), "u1", chunks=(4,), compression=32099, allow_unknown_filter=True)
        file["unknown"].id.write_direct_chunk((0,), b"abcd")


@pytest.fixture
def foreign(world, shared_path):
    on_first(world, lambda: write_with_h5py(shared_path / "foreign.h5"))
    return shared_path / "foreign.h5"


@pytest.fixture
def saved(shared_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 512)
    hp.save(shared_path / "saved.h5", {"u": WHOLE, "other": WHOLE[0]})
    return shared_path / "saved.h5"


def test_regions_of_any_file_in_any_layout(world, foreign, saved):
    npy = foreign.with_suffix(".npy")
    on_first(world, lambda: np.save(npy, np.asfortranarray(WHOLE)))
    places = [(foreign, name) for name in ("plain", "deep/./chunked", "/soft", "external")]
    for rng in seeded(36):
        region, dtype = random_region(rng, WHOLE.shape), rng.choice((None, "f8"))
        expected = np.asarray(WHOLE[region], dtype or WHOLE.dtype)
        layout = random_layout(rng, expected.shape, world.size).layout
        place = rng.choice([*places, (saved, "u"), (saved, "u"), (npy, None)])
        options = {"region": region, "dtype": dtype, "max_buffer": rng.choice((None, 8192))}
        assert_holds(hp.load(*place, layout, **options), expected)


def test_loading_into_a_pending_sum(world, saved):
    tensor = hp.load(saved, "u", hp.Layout(world.mesh("x"), partial="x"), dtype="f4")
    np.testing.assert_array_equal(tensor.local, WHOLE * (world.rank == 0))


def test_array_types_and_fill_values(foreign):
    assert_holds(hp.load(foreign, "vectors", region=np.s_[1:, 1:]), numbered((5, 3))[1:, 1:])
    assert_holds(hp.load(foreign, "unwritten"), np.full((4, 3), 7, "i2"))


def test_names_that_are_not_utf_8(foreign, capsys):
    assert_holds(hp.load(foreign, "gr\udcf6\udcdfe"), WHOLE)
    assert hp.info(foreign, "plain").file_attrs == {b"gr\xf6\xdfe": 3}
    assert main(["inspect", str(foreign)]) == 0
    assert r"gr\udcf6\udcdfe" in capsys.readouterr().out


def test_copied_attributes_bring_no_references_into_the_old_file(foreign):
    path = foreign.with_name("copy.h5")
    hp.save(path, {"u": WHOLE}, dataset_attrs={"u": hp.info(foreign, "plain").attrs})
    assert hp.info(path).attrs == {"unit": "K"}


def test_each_byte_is_read_once(world, saved, monkeypatch):
    sizes, read = [], Hdf5Reader.read
    monkeypatch.setattr(
        Hdf5Reader, "read", lambda *given: (sizes.append((data := read(*given)).nbytes), data)[1]
    )
    hp.load(saved, "u", hp.Layout(world.mesh("x"), None, None, "x"))
    shares = world.comm.allgather(sum(sizes))
    assert sum(shares) == WHOLE.nbytes
    assert max(shares) <= 2 * WHOLE.nbytes / world.size


def test_public_files_equal_h5py(world, test_data):
    pytest.importorskip("hdf5plugin")
    compared = 0
    for path in sorted((test_data / "hdf5").glob("*.hdf5")):
        if path.stem == "test_byteshuffle_compressed_datasets_latest":
            with pytest.raises(hp.StorageError, match=f"{path.name} is marked as open for writing"):
                hp.load(path, "any")
            continue
        with h5py.File(path) as file:
            names = []
            file.visit_links(names.append)
            for name in names[:: 1 if world.size < 3 else 5]:
                if not isinstance(dataset := file.get(name), h5py.Dataset):
                    continue
                if dataset.dtype.hasobject:
                    with pytest.raises(hp.UnsupportedError, match="variable length"):
                        hp.load(path, name)
                else:
                    expected = np.empty(0, dataset.dtype) if dataset.shape is None else dataset[...]
                    assert_holds(hp.load(path, name), expected)
                    compared += 1
    assert compared > 20


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_damage_is_named_on_every_rank(world, shared_path, monkeypatch, compression):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 2048)
    path = shared_path / "a.h5"
    hp.save(path, {"u": WHOLE, "other": WHOLE[0]}, compression=compression)
    with h5py.File(path) as file:
        dataset = file["u"].id
        start = dataset.get_chunk_info(11).byte_offset if compression else dataset.get_offset() + 17000
    on_first(world, lambda: flip_byte(path, start + 20))
    for rng in seeded(4):
        with pytest.raises(hp.CorruptionError, match=r"ataset 'u' of .*a\.h5.*damaged"):
            hp.load(path, "u", random_layout(rng, WHOLE.shape, world.size).layout)
    assert_holds(hp.load(path, "other"), WHOLE[0])
    assert_holds(hp.load(path, "u", region=np.s_[:2]), WHOLE[:2])


def test_an_edited_file_opens_without_verifying(world, saved):
    def edit():
        with h5py.File(saved, "r+") as file:
            file["u"][3] = 0

    on_first(world, edit)
    with pytest.raises(hp.CorruptionError, match="verify=False"):
        hp.load(saved, "u")
    assert_holds(
        hp.load(saved, "u", verify=False), np.where(np.arange(23)[:, None, None] == 3, 0, WHOLE).astype(">f4")
    )


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("missing", {}, KeyError, r"no dataset 'missing'.\nIt has \['deep/chunked'"),
        (None, {}, KeyError, "name the one you mean"),
        ("deep", {}, KeyError, "a group, not a dataset"),
        ("broken", {}, KeyError, "a broken link"),
        ("circle", {}, KeyError, "a broken link"),
        ("broken/below", {}, KeyError, "no dataset"),
        ("plain/below", {}, KeyError, "no dataset"),
        ("words", {}, TypeError, "variable length"),
        ("unknown", {}, OSError, "filter 32099"),
        ("plain", {"region": 23}, IndexError, "can't take 23"),
        ("plain", {"region": np.s_[:, :, :, :]}, IndexError, "4 entries"),
        ("plain", {"region": [[1, 2]]}, IndexError, "slices and integers"),
        ("plain", {"dtype": object}, TypeError, "never pickles"),
        ("plain", {"layout": hp.Layout(hp.Mesh({"x": 99}), "x")}, ValueError, "uses rank 98"),
        ("unwritten", {"layout": hp.Layout(hp.Mesh({"x": 1}), None, None, "x")}, ValueError, "dimensions"),
    ],
)
def test_bad_requests(foreign, name, options, error, message):
    with pytest.raises(error, match=message) as raised:
        hp.load(foreign, name, **options)
    assert isinstance(raised.value, hp.Error)


@pytest.mark.mpi(min_size=2)
def test_a_file_for_each_rank_is_refused_and_not_mixed(world, shared_path):
    np.save(shared_path / f"part{world.rank}.npy", np.roll(WHOLE, world.rank))
    with pytest.raises(hp.MismatchError, match=r"part1\.npy"):
        hp.load(shared_path / f"part{world.rank}.npy")
    assert_holds(hp.load(f"{shared_path}{'/.' * world.rank}/part0.npy"), WHOLE)


def test_bad_files(world, saved):
    def spoil():
        saved.with_name("text.h5").write_text("x,y\n1,2\n")
        saved.with_name("text.npy").write_text("x,y\n1,2\n")
        saved.with_name("short.h5").write_bytes(saved.read_bytes()[:9000])
        np.save(saved.with_name("objects.npy"), np.array([{}]))
        np.save(saved.with_name("short.npy"), WHOLE)
        with open(saved.with_name("short.npy"), "r+b") as file:
            file.truncate(9000)
        with h5py.File(saved, "r+") as file:
            file.attrs["hpcparallel_format"] = 2

    on_first(world, spoil)
    for name, error, message in [
        ("absent.h5", FileNotFoundError, "No such file"),
        ("text.h5", hp.CorruptionError, "not an HDF5 file"),
        ("text.npy", hp.CorruptionError, "not a .npy file"),
        ("short.h5", hp.CorruptionError, "truncated"),
        ("short.npy", hp.CorruptionError, "truncated"),
        ("objects.npy", hp.UnsupportedError, "never pickles"),
        ("saved.h5", hp.StorageError, "has format 2"),
    ]:
        with pytest.raises(error, match=f"{name}.*{message}") as raised:
            hp.load(saved.with_name(name), "u")
        assert isinstance(raised.value, hp.Error)

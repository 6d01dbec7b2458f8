"""`hpcparallel reshard`, a job that is killed, and pretrained models."""

import json
from pathlib import Path

import pytest
import safetensors
from checkpoints import assert_model, contents, llama, pattern_in, read, save_model, write_raw
from jobs import cli, script_on, succeeded

import hpcparallel as hp
from hpcparallel.cli.arguments import byte_count


def test_the_command_converts_and_inspect_lists_the_result(tmp_path):
    model, mesh = llama(), {"pp": 2, "tp": 4}
    src, dst = save_model(tmp_path / "in", *model, {"tp": 6}), pattern_in(tmp_path / "out", mesh)
    command = ["reshard", src, dst, "--rules", "llama", "--src-mesh", "tp=6", "--dst-mesh", "pp=2, tp=4"]
    lines = [" ".join(line.split()) for line in succeeded(cli(*command, "--dry-run")).stdout.splitlines()]
    assert "lm_head.weight bfloat16 (37, 7) (10, 7) 4" in lines
    assert any(line.startswith(f"{tmp_path}/out/model_pp1_tp3.safetensors 12 ") for line in lines)
    assert not (tmp_path / "out").exists()
    done = succeeded(cli(*command, "-n", 2, env={"TTY_COMPATIBLE": 1}))
    assert (done.stdout.count("Wrote"), "Resharding" in done.stderr) == (1, True)
    assert_model(dst, *model, mesh)
    listed = " ".join(succeeded(cli("inspect", tmp_path / "out/model_pp1_tp3.safetensors")).stdout.split())
    assert "lm_head.weight (9, 7) bfloat16 126 B" in listed
    assert "format pt" in listed
    failed = cli(*command[:-1], "pp=2 tp=4", "-n", 2)
    assert (failed.returncode, failed.stderr.count("A mesh is written as in pp=2,tp=4")) == (1, 1)


def test_the_command_picks_the_rules_and_takes_decimal_sizes(tmp_path):
    tensors, config = llama()
    src = save_model(tmp_path / "in", tensors, config | {"model_type": "mistral"}, {"tp": 2})
    done = succeeded(cli("reshard", src, tmp_path / "hf", "--src-mesh", "tp=2", "--max-file-size", "2KB"))
    assert "Using the rules llama" in done.stderr
    sizes = [sum(a.nbytes for a in read(path).values()) for path in tmp_path.glob("hf/*.safetensors")]
    assert (max(sizes) <= 2000, sum(sizes)) == (True, sum(a.nbytes for a in tensors.values()))


def test_sizes_as_people_write_them():
    sizes = {"100MB": 10**8, "5 gb": 5 * 10**9, "1.5GiB": 3 << 29, "4.1kB": 4100, "2G": 2 << 30}
    sizes |= {" 16MiB ": 16 << 20, "1TB": 10**12, "7": 7, "7B": 7}
    assert {text: byte_count(text, "--size") for text in sizes} == sizes
    for text in ("", "MB", "1,5GB", "1.5", "-1MB", "1iB", "1e3"):
        with pytest.raises(hp.ArgumentError, match=r"--size takes bytes or a size such as 16MiB, 100MB"):
            byte_count(text, "--size")


@pytest.mark.exhaustive
def test_a_killed_job_leaves_the_old_files_and_the_next_clears_its_drafts(tmp_path):
    mesh, new = {"tp": 2}, llama()
    src, dst = save_model(tmp_path / "in", *new), save_model(tmp_path / "out", *llama(dtype="f4"), mesh)
    old = contents(tmp_path / "out")
    dying = """
        import itertools
        calls, pwrite = itertools.count(), os.pwrite
        os.pwrite = lambda *a: os.kill(os.getpid(), 9) if next(calls) == 20 else pwrite(*a)
        hp.reshard(*sys.argv[1:], dst_mesh={"tp": 2}, rules="llama")
    """
    assert script_on(2, dying, src, dst).returncode != 0
    left = contents(tmp_path / "out")
    drafts = [path for path in left if path not in old]
    assert {path: left[path] for path in old} == old
    assert [path.name[0] for path in drafts] == [".", "."]
    for draft in drafts:
        with pytest.raises(safetensors.SafetensorError):
            read(draft)
    succeeded(cli("reshard", src, dst, "--dst-mesh", "tp=2", "--rules", "llama"))
    assert contents(tmp_path / "out").keys() == old.keys()
    assert_model(dst, *new, mesh)


@pytest.mark.slow
def test_a_tensor_of_over_4_gib(tmp_path):
    """The source is sparse: zeros, but for its last bytes."""
    rows, src = (1 << 16) + 1, tmp_path / "one.safetensors"
    write_raw(src, {"w": {"dtype": "U8", "shape": [rows, 1 << 16], "data_offsets": [0, rows << 16]}})
    with open(src, "r+b") as file:
        file.seek(src.stat().st_size + (rows << 16) - 3)
        file.write(b"end")
    (tmp_path / "rules.toml").write_text('[[rule]]\nnames = "w"\nlayout = "-,tp"')
    options = ["--dst-mesh", "tp=2", "--rules", tmp_path / "rules.toml"]
    succeeded(cli("reshard", "-n", 2, src, tmp_path / "{tp}.safetensors", *options, timeout=600))
    for at, end in enumerate([bytes(4), b"\0end"]):
        with safetensors.safe_open(tmp_path / f"{at}.safetensors", "numpy") as file:
            assert file.get_slice("w").get_shape() == [rows, 1 << 15]
            assert file.get_slice("w")[rows - 1 :].tobytes()[-4:] == end
        (tmp_path / f"{at}.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rules", "meshes"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", [{"pp": 2, "tp": 3}, {"pp": 4, "tp": 9}]),
        ("distilbert/distilgpt2", "gpt2", [{"pp": 2, "tp": 4}, {"pp": 4, "tp": 6}]),
    ],
)
def test_a_pretrained_model_to_shards_to_other_shards_and_back(tmp_path, name, rules, meshes):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["model.safetensors", "config.json"]))
    tensors, config = read(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    src, given = folder, []
    for ranks, mesh in enumerate([*meshes, {}], 1):
        dst, text = pattern_in(tmp_path / str(ranks), mesh), ",".join(f"{a}={n}" for a, n in mesh.items())
        wanted = ["--dst-mesh", text] * bool(mesh)
        succeeded(cli("reshard", "-n", ranks, "--rules", rules, src, dst, *given, *wanted))
        assert_model(dst, tensors, config, mesh)
        src, given = dst, ["--src-mesh", text]

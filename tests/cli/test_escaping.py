import sys

import h5py
import pytest
from jobs import cli, finish, start

from hpcparallel.cli import main
from hpcparallel.report import Progress, escaping_output, log, print_table

NASTY = "é\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"é\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def path(tmp_path):
    with h5py.File(path := tmp_path / f"{NASTY}.h5", "w") as file:
        file[f"{NASTY}\nforged"] = [1, 2]
        file.attrs[NASTY] = NASTY
    return str(path)


def test_inspect_escapes_paths_names_and_attributes(path, capsys):
    assert main(["inspect", path]) == 0
    out = capsys.readouterr().out
    assert out.count(SHOWN) == 4
    assert rf"{SHOWN}\nforged" in out
    assert out.replace("\n", "").isprintable()


def test_verify_escapes_its_lines(path):
    assert rf"{SHOWN}.h5:{SHOWN}\nforged" in cli("verify", path).stdout


def test_errors_are_escaped(capsys):
    assert main(["inspect", f"{NASTY}.h5"]) == 1
    assert f"{SHOWN}.h5" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["inspect", "a", NASTY])
    assert SHOWN in capsys.readouterr().err


def test_a_traceback_is_escaped():
    program = (
        "from hpcparallel.cli import main\nfrom hpcparallel.cli.commands import inspect\n"
        "def run(arguments): raise RuntimeError(arguments.path)\ninspect.run = run\nmain()"
    )
    assert f"RuntimeError: {SHOWN}" in finish(start([sys.executable, "-c", program, "inspect", NASTY])).stderr


def test_a_terminal_gets_our_control_characters_but_not_a_name_s(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    log(NASTY)
    with escaping_output():
        print_table([NASTY], [[NASTY]])
        with Progress(NASTY, 4):
            pass
    out, err = capsys.readouterr()
    assert out.count(SHOWN) == 2
    assert f"] {SHOWN}\n" in err
    assert f"{SHOWN} " in err
    assert "\x1b[1m" in out
    assert "\x1b[2K" in err
    assert "\x07" not in out + err

import re

from hpcparallel.report import Progress, progress


def test_a_batch_job_gets_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with Progress("blur", 4000, done=1000) as bar:
        bar.advance(1000)
        print("peak 3")
    out, err = capsys.readouterr()
    assert out == "peak 3\n"
    assert re.fullmatch(r"\[[\d:]{8}\] blur: 2,000 of 4,000 \(50%\)\n", err)


def test_on_a_terminal_a_print_gets_a_line_of_its_own_above_the_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Progress("[blur]", 4, done=1):
        print("[/peak] 3", end="", flush=True)
    shown = capsys.readouterr().err
    assert re.search(r"\[blur\].*25%.*\r\x1b\[2K\[/peak\] 3\n\[blur\]", shown)

"""Calls that a rank gives up midway. No rank is left waiting, and none gets another call's data."""

import textwrap

import pytest
from collective_calls import CALLS
from jobs import ROOT, only_exhaustive, python_on, script_on, succeeded

START = """
world = hp.world()
mesh = world.mesh("x")
whole = np.arange(600.0 * 700).reshape(600, 700)
t = hp.distribute(whole, hp.Layout(mesh, "x"))
columns = hp.Layout(mesh, None, "x")
"""


def job_of(source, *arguments, ranks=2, **env):
    return script_on(ranks, START + textwrap.dedent(source), *arguments, env=env, timeout=40)


@pytest.mark.parametrize(
    ("ranks", "side", "error", "shares", "sample"),
    [(2, 307, "interrupt", 1, 0), (3, 13, "interrupt", 1, 2), (2, 13, "timeout", 0, 1)],
)
@pytest.mark.parametrize("half", [0, only_exhaustive(1)])
def test_every_wait_of_every_call_is_interrupted(
    tmp_path, exhaustive, ranks, side, error, shares, sample, half
):
    """Each job tests half of the calls, as abandoned groups would use up MPI's communicators."""
    calls = list(CALLS)[half::2] if exhaustive else list(CALLS)[sample::7]
    env = {"HPCPARALLEL_TIMEOUT": 30, "HPCPARALLEL_SHARED_MEMORY": shares, "OMP_NUM_THREADS": 1}
    arguments = tmp_path, side, error, *calls
    job = python_on(ranks, ROOT / "tests/interrupted_job.py", *arguments, env=env, timeout=400)
    assert "calls with none: []" in job.stdout, job.stdout + job.stderr


def test_a_save_after_a_real_interrupt_is_refused_at_once_or_right(tmp_path):
    job = job_of(
        """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3 * (world.rank == 0))
        time.sleep(world.rank)
        try:
            t.redistribute(columns)
        except (KeyboardInterrupt, hp.AbandonedError):
            try:
                hp.save(sys.argv[1], {"t": t})
            except hp.AbandonedError as error:
                print(f"{world.rank} {error}".splitlines()[0] + "\\n", end="", flush=True)
        """,
        tmp_path / "a.h5",
    )
    for rank in range(2):
        assert f"{rank} The group's ranks are out of step" in job.stdout, job.stderr
    assert job.stdout.count("redistribute(") == job.stdout.count("after KeyboardInterrupt") == 2
    assert not list(tmp_path.iterdir())


def test_an_interrupt_before_the_vote_leaves_the_group_in_step():
    source = """
        def interrupted(block):
            if world.rank == 0:
                raise KeyboardInterrupt
            return block

        try:
            t.map(interrupted)
        except hp.RemoteError if world.rank else KeyboardInterrupt:
            assert (t.gather() == whole).all()
        else:
            sys.exit(1)
    """
    succeeded(job_of(source))


def test_without_checks_a_rank_that_has_no_room_still_tells_the_others():
    source = """
        if world.rank == 0:
            np.empty = lambda *given: bytearray(1 << 62)
        try:
            t.redistribute(columns)
        except MemoryError:
            print("raised", flush=True)
    """
    assert job_of(source, HPCPARALLEL_CHECK=0).stdout.count("raised") == 2


@pytest.mark.parametrize(
    ("call", "frozen", "named", "level"),
    [
        ("t.gather()", "_NativeRun.__init__", "the data of gather", "multiple"),
        ("world.allreduce(whole)", "_NativeRun.packed", "the data of allreduce", "multiple"),
        ("world.subgroup([1, 0])", "watchdog.ending_job_after", "make a communicator", "multiple"),
        ("world.subgroup([1, 0])", "watchdog.ending_job_after", "make a communicator", "funneled"),
    ],
)
def test_a_rank_that_freezes_inside_a_call_ends_the_job(call, frozen, named, level):
    source = f"""
        from hpcparallel.comm.exchange.native import _NativeRun
        from hpcparallel.comm.runtime import watchdog
        if world.rank == 1:
            {frozen} = lambda *given: time.sleep(100)
        {call}
    """
    job = job_of(source, HPCPARALLEL_TIMEOUT=2, MPI4PY_RC_THREAD_LEVEL=level)
    assert job.returncode
    assert "rank 0 timed out after 2 s" in job.stderr
    assert named in job.stderr


def test_a_channels_failed_send_is_raised_on_the_producer():
    source = """
        from hpcparallel.comm.exchange import messages
        channel = world.channel([0], [1])
        try:
            if world.rank == 0:
                mine = hp.zeros((9,), hp.Layout(channel.group.mesh("x")), group=channel.group)
                messages._MessagesRun._send = lambda *given: 1 / 0
                channel.put(mine)
            else:
                next(channel)
        except ZeroDivisionError:
            print("raised", flush=True)
    """
    assert job_of(source).stdout.count("raised") == 2


@pytest.mark.parametrize(
    "to", ["columns", "hp.Layout(t.layout.mesh), hp.empty(t.shape, hp.Layout(t.layout.mesh))"]
)
def test_a_rank_that_leaves_a_prepared_move_is_noticed(to):
    job = job_of(f"move = hp.Redistribution(t, {to})\nfor _ in range(3 + world.rank):\n    move.run()")
    assert "rank 0 finished and left" in job.stderr


def test_an_error_in_a_move_that_no_peer_starts_gives_up_the_group():
    source = """
        try:
            with hp.Redistribution(t, columns) as move:
                if world.rank == 0:
                    move.start()
                    1 / 0
        except ZeroDivisionError:
            print("its own error", flush=True)
        world.barrier()
    """
    job = job_of(source)
    assert "its own error" in job.stdout
    assert "out of step" in job.stderr

"""`Group.recover`, after ranks have fallen out of step."""

import signal
import textwrap

import pytest
from collective_calls import CALLS
from jobs import ROOT, only_exhaustive, python_on, script_on, succeeded

from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment

START = """
import contextlib, signal
world = hp.world()
mesh, last = world.mesh("x"), world.size - 1
rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
whole = np.arange(600.0 * 700).reshape(600, 700)
t = hp.distribute(whole, rows)
signal.signal(signal.SIGALRM, signal.default_int_handler)

@contextlib.contextmanager
def raising(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind}")
"""


def job_of(source, ranks=2, **env):
    env = {"HPCPARALLEL_TIMEOUT": 20} | env
    return succeeded(script_on(ranks, START + textwrap.dedent(source), env=env, timeout=60))


@pytest.mark.parametrize(
    ("ranks", "side", "shares", "step"),
    [(2, 307, 1, 0), only_exhaustive(3, 13, 1, 1), only_exhaustive(2, 307, 0, 2)],
)
def test_a_call_works_again_whichever_wait_was_interrupted(tmp_path, exhaustive, ranks, side, shares, step):
    """A job takes only some of the calls, as each recovery uses up communicators."""
    calls = list(CALLS)[step::3] if exhaustive else ["redistribute", "Redistribution", "subgroup"]
    env = {"HPCPARALLEL_TIMEOUT": 30, "HPCPARALLEL_SHARED_MEMORY": shares, "OMP_NUM_THREADS": 1}
    job = python_on(ranks, ROOT / "tests/recovering_job.py", tmp_path, side, *calls, env=env, timeout=400)
    assert "calls with none: []" in succeeded(job).stdout


@pytest.mark.parametrize("shares", [1, only_exhaustive(0)])
def test_what_was_made_before_still_works(shares):
    source = """
        pair = world.subgroup([last, 0])
        part = pair and hp.distribute(whole, hp.Layout(pair.mesh("x"), "x"), group=pair)
        h, move = t.with_halo(1, boundary="wrap"), hp.Redistribution(t, columns)
        small, into = hp.distribute(whole[:5, :5], rows), hp.empty((5, 5), columns)
        small.redistribute(columns, out=into), small.sum(), move.run()
        if world.rank == 0:  # the others have failed before these
            update = h.update_halo(wait=False)
            move.start()
            with raising(hp.AbandonedError):
                part.sum()
        world.recover()
        if world.rank == 0:
            for dropped in (update, move):
                with raising(hp.AbandonedError):
                    dropped.wait()
        t += 1
        h += 2
        small += 3
        h.update_halo()
        band = t.index[0]
        assert (h.padded == np.pad(whole + 2, 1, "wrap")[band.start : band.stop + 2]).all()
        assert (move.run().gather() == whole + 1).all()
        assert (small.redistribute(columns, out=into).gather() == whole[:5, :5] + 3).all()
        assert small.sum() == (whole[:5, :5] + 3).sum()
        assert not pair or part.sum() == whole.sum()
        # A new halo must not get the tag of one that is alive.
        other = t.with_halo(1)
        assert other._filling.lease.tag not in (h._filling.lease.tag, move._move.lease.tag)
        world.close()
    """
    job_of(source, 3, HPCPARALLEL_SHARED_MEMORY=shares)


def test_nothing_from_before_arrives_afterwards():
    source = """
        channel, buffer = world.channel([0], [1]), np.zeros(1 << 22)
        if world.rank == 0:
            world.send("stale", 1)
            channel.put("stale")
            world.isend(np.ones(1 << 22), 1, tag=1)
        else:
            under_way, unmatched = world.irecv(0, tag=1, out=buffer), world.irecv(0, tag=2)
            while under_way.source is None:
                under_way.test()
        world.recover()
        buffer[...] = 2
        if world.rank == 0:
            world.send("fresh", 1)
        else:
            assert world.recv(0) == "fresh"
            assert unmatched.test()
            with raising(hp.AbandonedError):
                unmatched.wait()
        with raising(hp.AbandonedError), channel:
            next(channel) if world.rank else channel.put(1)
        with world.channel([0], [1]) as channel:
            assert next(channel) == "fresh" if world.rank else channel.put("fresh") is None
        t.gather()
        assert (buffer == 2).all()
    """
    job_of(source, HPCPARALLEL_SHARED_MEMORY=0)


@pytest.mark.parametrize("shares", [0, only_exhaustive(1)])
def test_an_interrupt_as_any_mpi_call_returns_loses_no_buffer(exhaustive, shares):
    """Python raises an interrupt when a C function returns, before its result is stored anywhere."""
    source = f"""
        import itertools, weakref
        from hpcparallel.comm.runtime import agreement, recovery, requests
        recovery._SECONDS_BEFORE_RELEASING = 0.01
        recovery._SECONDS_FOR_A_ROUND = agreement.SECONDS_TO_SHARE_A_FAILURE = 0.1
        calls = {{
            "alltoall": lambda: world.alltoall(whole[:4], 1).sum(),
            "redistribute": lambda: t.redistribute(hp.Layout(mesh, hp.Cyclic("x"))).local.sum(),
            "subgroup": lambda: world.subgroup([1, 0]).__exit__(None, None, None),
        }}

        def interrupt(frame, event, _):
            global countdown
            is_post = frame.f_code is requests.post.__code__
            if "comm" in frame.f_code.co_filename and (event == "line" or (is_post and event == "return")):
                given = "".join(frame.f_code.co_names)
                if is_post or "Iall" in given or "Ibarrier" in given:
                    if (countdown := countdown - 1) == -1:
                        names = {{"votes", "received"}}.intersection(frame.f_locals)
                        buffers.extend(weakref.ref(frame.f_locals[each]) for each in names)
                        raise KeyboardInterrupt
            return interrupt

        for name, call in calls.items():
            expected = call()
            for number in itertools.count(0, {1 if exhaustive else 7}):
                countdown, buffers = number, []
                with contextlib.suppress(KeyboardInterrupt, hp.Error):
                    sys.settrace(interrupt if world.rank == 0 else None)
                    call()
                sys.settrace(None)
                is_abandoned = bool(world.context.refusal)
                world.recover()
                assert not is_abandoned or all(each() is not None for each in buffers), (name, number)
                assert call() == expected, (name, number)
                if world.broadcast(countdown >= 0):
                    break
    """
    job_of(source, HPCPARALLEL_SHARED_MEMORY=shares)


@pytest.mark.parametrize("call", ["world.recover()", "hp.Group(world.comm)"])
def test_an_interrupted_meeting_can_be_repeated(call):
    source = f"""
        if world.rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with raising(KeyboardInterrupt):
                {call}
        time.sleep(0.5 * world.rank)
        {call}
        world.recover()
        assert t.sum() == whole.sum()
    """
    job_of(source)


def test_a_move_that_only_one_rank_has_prepared_again_still_runs():
    source = """
        move, other = hp.Redistribution(t, columns), hp.Redistribution(t, rows)
        world.recover()
        with raising(hp.MismatchError):
            (move if world.rank else other).run()
        usual = move._preparation
        move._preparation = lambda out: (usual(out), 1 / world.rank)[0]
        with contextlib.suppress(ZeroDivisionError, hp.Error):
            move.run()
        move._preparation = usual
        world.recover()
        assert (move.run().gather() == whole).all()
    """
    job_of(source)


def test_a_closed_group_does_not_recover():
    source = """
        pair = world.subgroup([0, 1])
        pair.close()
        with raising(hp.ArgumentError):
            pair.recover()
        with contextlib.suppress(ZeroDivisionError, hp.Error), world.subgroup([0, 1]) as left:
            1 / world.rank
        world.recover()
        try:
            left.barrier()
        except hp.ArgumentError as error:
            print(error)
    """
    assert job_of(source).stdout.count("has been closed") == 2


def test_the_notebook_page_works_under_ipyparallel(tmp_path, monkeypatch):
    ipp = pytest.importorskip("ipyparallel")
    for name, value in launch_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("HPCPARALLEL_TIMEOUT", "60")
    cluster = ipp.Cluster(engines="mpi", n=2, log_level=40, delay=0)
    cluster.config.MPILauncher.mpi_cmd = [find_mpiexec()]
    with cluster as client:
        ranks = client[:]
        cell = "import hpcparallel as hp; world = hp.world(); t = hp.arange(10)"
        ranks.execute(cell).get(60)
        failing = ranks.execute("1 / world.rank; t.sum()")
        assert not failing.wait(1.5)
        client.send_signal(signal.SIGINT, block=True)
        errors = failing.get(30, return_exceptions=True)
        assert [error.ename for error in errors] == ["ZeroDivisionError", "KeyboardInterrupt"]
        with pytest.raises(ipp.error.CompositeError, match=r"recover\(\)"):
            ranks.execute("t.sum()").get(30)
        ranks.execute("world.recover(); total = int(t.sum())").get(30)
        assert ranks["total"] == [45, 45]
        shown = ranks.execute("t", silent=False).get(30)
        assert all("<svg" in reply.execute_result["data"]["text/html"] for reply in shown)

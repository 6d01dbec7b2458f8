import gc
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from jobs import script_on, succeeded

import hpcparallel as hp

WHOLE = np.arange(42.0).reshape(7, 6) * (1 + 1j)

LOST = [
    "np.add(t[1:], 1, out=t[1:])",
    "t[0][:] = 1",
    "t[0][1] += 1",
    "t[1:][1:][0] = 1",
    "t.imag[...] = 1",
    "t.real[t.real > 3] = 1",
    "t.T[0] = 1",
    "np.moveaxis(t, 0, 1)[0] = 1",
    "np.reshape(t, -1)[0] = 1",
    "t[1:].local = 0",
    "np.clip(t.real, 0, 1, out=t.real)",
    "np.modf(t.real, out=(None, t.imag))",
    "np.matmul(t, np.eye(6), out=t[:])",
    "t.map(np.negative, out=t[:])",
    "t.redistribute(t.layout, out=t[:])",
    "hp.Redistribution(t, t.layout, out=t[:]).run()",
    "v = t.reshape(-1); v *= 2",
    "v = t[None]; v **= 2",
    "v = t[1:]; v /= v.max()",
    "v = t[1:]; v += 1; v.sum(); v -= WHOLE[1:]",
    "v = t[1:]; v += 1; v.shape, v.dtype, v.device, repr(v)",
    "v = (t + 1)[1:]; v[0][:] = 1",
    "u = t.real.copy(); v = u.conj(); v += 1",
    "a = t.local.copy(); hp.from_local(a, t.layout)[0][:] = 1",
]
KEPT = [
    "t[1:] += 1",
    "t[1:, ::2] *= t[:-1, 1::2]",
    "t[:0] += 1",
    "t[1:], t.T, t.real",
    "t += 1; u = t.copy(); u += 1; w = t[1:].copy(); w += 1",
    "t[1:] = np.add(t[1:], 1, out=t[1:])",
    "u = t + 1; u = u.reshape(-1); u *= 2",
    "v = t[1:]; a = v.local; v += 1; del v; a.sum()",
    "v = t[:]; move = hp.Redistribution(v, t.layout); v += 1; move.run()",
    "hp.fft.irfftn(hp.fft.rfftn(t.real.reshape(-1)[:41]), s=41)",
    "u = np.roll(t, 1); u += 1",
    "v = t[0:0]; v += 1",
]
READS = [
    "v.local",
    "v.gather(0)",
    "v.sum()",
    "v.mean(0)",
    "v + 1",
    "t + v",
    "t += v",
    "v @ np.ones(6)",
    "v[0, 0]",
    "v.reshape(-1)",
    "v.redistribute(t.layout)",
    "v.to('cpu')",
    "v.with_halo(1)",
    "t.map(np.add, v)",
    "t[...] = v",
    "np.stack([t, v])",
    "hp.fft.fftn(v)",
    "hp.save(folder / 'v.h5', {'v': v})",
    "pipe = hp.Pipeline(folder); pipe.stage(lambda state: {'v': v}); pipe.run()",
]


@contextmanager
def recorded():
    """Record warnings with the garbage collector off, so that a copy kept alive by a cycle is noticed."""
    gc.disable()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield caught
    finally:
        gc.enable()


def warnings_of(program, world, **names):
    names |= {"np": np, "hp": hp, "WHOLE": WHOLE, "t": hp.distribute(WHOLE, hp.Layout(world.mesh("x"), "x"))}
    with recorded() as caught:
        exec(compile(f"\n\n{program}", "users.py", "exec"), names)
        names.clear()
    return [(each.category, each.filename, each.lineno) for each in caught]


@pytest.mark.mpi
@pytest.mark.parametrize("program", LOST)
def test_a_lost_write_warns_at_the_users_line(world, program):
    assert warnings_of(program, world) == [(hp.LostWriteWarning, "users.py", 3)]


@pytest.mark.mpi
@pytest.mark.parametrize("program", KEPT + [f"v = t[:]; v += 1; {read}" for read in READS])
def test_a_correct_program_is_quiet(world, program, shared_path):
    assert warnings_of(program, world, folder=shared_path) == []


def test_a_forked_child_does_not_report_what_its_parent_goes_on_to_read():
    program = """
        t = hp.zeros(4, hp.Layout(hp.world().mesh("x"), "x"))
        v = t[1:]
        v += 1
        os.waitpid(os.fork() or sys.exit(), 0)
        assert v.sum() == 3
    """
    assert "LostWriteWarning" not in succeeded(script_on(2, program)).stderr


def test_a_copy_that_lives_until_the_end_is_reported_then():
    program = "t = hp.zeros((4, 4), hp.Layout(hp.world().mesh('x'), 'x'))\nv = t.reshape(-1)\nv *= 2"
    assert "<string>:6: LostWriteWarning: This write is lost" in succeeded(script_on(2, program)).stderr

"""Tests one rank of a large job, with the planning benchmark's fake MPI."""

from jobs import ROOT, script_on, succeeded


def test_a_repeated_collective_plans_nothing_and_makes_few_calls():
    source = """
        sys.path.append(sys.argv[1])
        from null_mpi import collectives, imagined_group
        from hpcparallel.comm.exchange import schedule

        group = imagined_group(5000)
        for name, call in collectives(group).items():
            call()
            plan, schedule.RoundSchedule.__init__ = schedule.RoundSchedule.__init__, None
            events = []
            sys.setprofile(lambda *_: events.append(1))
            call()
            sys.setprofile(None)
            schedule.RoundSchedule.__init__ = plan
            assert len(events) < 2000, (name, len(events))
    """
    succeeded(script_on(1, source, ROOT / "scripts/bench", timeout=120))

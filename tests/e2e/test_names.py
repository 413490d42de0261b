"""Steps that were started apart find each other by name."""

import pytest

from harness import mpis

MEET = """
    {} srun --overlap -N1 -n2 -w n1 $BIN/connect server ocean &
    {} srun --overlap -N1 -n1 -w n2 $BIN/connect client ocean
    wait $!
"""


@mpis("mpich5", "ompi4", "ompi5")
def test_two_steps_meet_by_name_and_connect(sh):
    done = sh(f"job bash -ec '{MEET.format('', '')}'")
    assert (done.lines, done.complaints) == (["ok", "ok"], [])


@mpis("mpich5", "ompi5")
@pytest.mark.cluster(separate_hosts=True)
def test_they_meet_when_their_sruns_are_on_different_hosts(sh):
    done = sh(f"job bash -ec '{MEET.format('on login', 'on n2')}'")
    assert (done.lines, done.complaints) == (["ok", "ok"], [])


def test_a_name_is_taken_while_its_step_runs_and_goes_when_it_ends(sh):
    sh.client("""
        pmi = connect()
        if sys.argv[1] == "first":
            assert pmi.publish("ocean", "first")
            touch("published")
            await_file("seen")
        else:
            await_file("published")
            assert not pmi.publish("ocean", "second") and pmi.lookup("ocean") == "first"
            touch("seen")
            await_file("ended")
            assert pmi.lookup("ocean") is None and pmi.publish("ocean", "second")
        pmi.finalize()
    """)
    step = "srun --overlap -N1 -n1 ./client"
    sh(f"job bash -ec '{step} second & {step} first; touch ended; wait $!'", timeout=30)

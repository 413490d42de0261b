"""When Slurm ends a family, brood gives the reason once."""

import pytest

from harness import FAILURE


def start(sh, options=""):
    sh.client("""
        pmi = connect()
        assert CHILD or RANK or pmi.spawn(Command(SELF, n=2))
        touch(f"ready{int(CHILD)}{RANK}")
        time.sleep(300)
    """)
    running = sh.start(f"srun -N2 -n2 {options} ./client")
    sh.env["JOB"] = sh("soon test -e ready00 -a -e ready10 -a -e ready11; squeue -h -o %i").out.strip()
    return running


def test_a_cancel_is_reported_once(sh):
    running = start(sh)
    sh("scancel $JOB")
    running.wait(FAILURE).complained(r"job \d+ was cancelled")


def test_a_time_limit_is_reported_once(sh):
    running = start(sh, "--time=5")
    sh("scontrol update JobId=$JOB EndTime=now+1", user="root")
    running.wait(FAILURE).complained("reached its time limit")


PREEMPTING = ["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"]
PREEMPTING += ["PartitionName=all Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=9"]


@pytest.mark.cluster(conf=PREEMPTING, fresh=True)
def test_preemption_is_reported_once(sh):
    running = start(sh)
    sh("sbatch -p urgent -N2 -n16 --wrap true")
    running.wait(FAILURE).complained("was preempted")


@pytest.mark.cluster(fresh=True)
def test_a_node_failure_is_reported_once(sh):
    running = start(sh)
    sh("scontrol update NodeName=n2 State=DOWN Reason=test", user="root")
    running.wait(FAILURE).complained("a node failed")

"""BROOD_TRACE."""

import json
import re

import pytest

from harness import FAILURE, mpis

LAUNCH = "TOKEN=hunter2 job srun -N1 -n1"


@pytest.fixture
def client(sh):
    sh.client("""
        pmi = connect()
        pmi.put("colour", "teal")
        pmi.fence()
        assert CHILD or pmi.spawn(Command(SELF, host="n2", env="PASSWORD=hunter2"))
        pmi.finalize()
    """)


def test_a_trace_shows_exchanges_placements_and_command_lines_but_no_secret(sh, client):
    trace = sh(f"BROOD_TRACE=1 {LAUNCH} ./client").err
    for event in (r"> Put .*colour", "> Barrier", "< Done", "placed .*client on n2", "srun .*--overlap"):
        assert re.search(rf"^brood: trace \d+\.\d+ \d+\.0 rank 0 .*{event}", trace, re.M), event
    assert re.search(r"\.1 rank 0 > Finalize", trace)
    assert "hunter2" not in trace and not re.search(r"[0-9a-f]{32}|(\d+, ){31}", trace)


@mpis("ompi5")
def test_a_timeline_pairs_each_request_with_its_reply(sh):
    assert sh(f"BROOD_TRACE=trace.json {LAUNCH} $BIN/spawn 1 1").complaints == []
    text = sh.read("trace.json")
    events = json.loads(text)
    assert {"Spawn", "Collect", "placed"} <= {event["name"] for event in events}
    assert len({event["args"]["name"] for event in events if event["name"] == "process_name"}) >= 2
    phases = [event["ph"] for event in events]
    assert phases.count("B") == phases.count("E")
    assert "hunter2" not in text


def test_a_timeline_that_cannot_be_written_is_an_error(sh):
    sh("BROOD_TRACE=/nonexistent/trace.json srun true", FAILURE).complained("/nonexistent/trace.json")

"""The standard streams of ranks under `brood run`: terminals, unfinished lines, labels, files and input."""

import re

import pytest

from harness import FAILURE

LAST_WORDS = """#!/usr/bin/python3 -E
import os
print("reached the solver")
os.kill(os.getpid(), 9)
"""


def test_what_a_rank_has_printed_before_a_crash_arrives_if_it_has_a_terminal(sh):
    sh.write("crash", LAST_WORDS)
    assert sh("brood run ./crash", 137).out == ""
    assert sh("job brood run -n 2 --ppn 1 -u ./crash", 137).lines[0] == "reached the solver"
    assert "reached the solver" in sh("script -qec 'brood run ./crash' /dev/null", 137).out


def test_a_rank_s_terminal_changes_no_byte_and_has_the_user_s_size(sh):
    sh("head -c 3M /dev/urandom >data; brood run -u sh -c 'test -t 1 && cat data' | cmp - data")
    done = sh("""script -qec "stty rows 31 cols 97; brood run sh -c 'stty size <&1'" /dev/null""")
    assert done.out.split() == ["31", "97"]


@pytest.mark.cluster(separate_hosts=True)
def test_much_output_is_exact_and_can_be_read_on_its_way_only_within_one_host(sh):
    sh.write(
        "listen",
        """
        #!/usr/bin/python3 -IS
        import os, socket, time
        while not os.path.exists("sent"):
            time.sleep(0.05)
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        os.rename("sent", "listening")
        while len(packet := wire.recv(1 << 16)) < 1400:
            pass
        print("clear" if b"secret\\nsecret" in packet else "encrypted")
        """,
    )
    sh("head -c 8M < <(yes secret) >data")
    rank = "sh -c 'cat data; touch sent; until test -e listening; do sleep 0.05; done; cat data'"
    for host, seen in (("n1", "clear"), ("n2", "encrypted")):
        listener = sh.start("./listen", user="root", host="n1")
        sh(f"salloc -Q -N2 brood run -n 1 -H {host} {rank} | cmp - <(cat data data); rm listening", host="n1")
        assert listener.wait().lines == [seen]


def test_a_reader_that_has_seen_enough_ends_a_rank_that_ignores_errors_of_its_terminal(sh):
    done = sh("brood run -u sh -c 'while :; do echo y; done 2>/dev/null' | head -1", 141)
    assert done.lines == ["y"]


def test_a_progress_bar_shows_in_a_log_while_it_moves_and_gives_way_to_others(sh):
    sh.write(
        "rank",
        """#!/bin/bash
        if [ $SLURM_PROCID = 0 ]; then
            until grep -q 40% log; do printf '\\r40%%' >&2; sleep 0.05; done
            printf ' half' >&2
            until grep -q news log; do sleep 0.05; done
            printf again >&2
            until grep -q again log; do sleep 0.05; done
            exit 3
        fi
        until grep -q half log; do sleep 0.05; done
        echo news; exec sleep 60""",
    )
    sh("job brood run -n 2 --ppn 1 --tag '%r> ' ./rank >log 2>&1", 3)
    log = (sh.dir / "log").read_bytes()
    assert re.match(rb"0> (\r40%)+ half\n1> news\n0> again\nbrood: ", log), log


def test_a_tag_says_who_wrote_a_line_and_when(sh):
    done = sh("TZ=UTC job brood run -n 2 --ppn 1 --tag '%D|%d|%h|%r|%s|%i|' sh -c 'echo $$'; date -u +%s")
    for rank, line in enumerate(sorted(done.lines[:2], key=lambda line: line.split("|")[3])):
        numbers, words, *who, pid, text = line.split("|")
        assert (who, pid) == ([f"n{rank + 1}", str(rank), "stdout"], text)
        times = sh(f"date -ud '{numbers}' +%s; date -ud '{words}' +%s").lines
        assert times[0] == times[1] and 0 <= int(done.lines[2]) - int(times[0]) < 90


def test_each_rank_has_its_files_and_nothing_of_an_earlier_run_stays_in_them(sh):
    run = "job brood run -n 2 --ppn 1"
    done = sh(f"{run} -o logs/%r.out -e logs/%r.err sh -c 'echo out $SLURM_PROCID; echo err $SLURM_PROCID >&2'")
    assert (done.out, done.err) == ("", "")
    assert sh("cat logs/*").lines == ["err 0", "out 0", "err 1", "out 1"]
    assert sh(f"{run} -o logs/%r.out -e logs/%r.err echo new; cat logs/*").lines == ["new", "new"]
    assert sorted(sh(f"{run} -o logs/0.out sh -c 'echo a; echo b >&2'; cat logs/0.out").lines) == list("aabb")


def test_errors_that_are_sent_to_dev_stderr_do_not_empty_the_log(sh):
    sh("{ echo before >&2; brood run -o out -e /dev/stderr sh -c 'echo a; echo b >&2'; echo after >&2; } 2>log")
    assert (sh.read("out"), sh.read("log")) == ("a\n", "before\nb\nafter\n")


def test_a_line_of_python_s_is_not_cut_where_its_buffer_was_full(sh):
    rows = "for row in range(1000): print(*'abcdefghi', sep=','); time.sleep(0.6 * (row == 600))"
    done = sh(f'brood run -n 2 python3 -Ec "import time\n{rows}"')
    assert done.lines == ["a,b,c,d,e,f,g,h,i"] * 2000


def test_a_file_that_cannot_be_written_is_named(sh):
    sh("touch plain; brood run -o plain/out echo lost", 1).complained("cannot write to plain/out")
    assert "`%q`" in sh("brood run -o out.%q true", 2).err


def test_each_rank_that_is_named_gets_all_the_input_even_if_another_has_closed_its_own(sh):
    whole = sh("head -c 3M /dev/urandom >data; cksum <data").lines[0]
    done = sh("job brood run -n 4 --ppn 2 -l -i 1-3 cksum <data")
    assert sorted(done.lines) == ["0: 4294967295 0", *(f"{rank}: {whole}" for rank in (1, 2, 3))]
    done = sh("job brood run -n 4 --ppn 2 -i all sh -c 'test $SLURM_PROCID != 3 || cksum' <data")
    assert done.lines == [whole]


def test_input_that_goes_to_no_rank_is_left_to_the_shell_and_a_rank_too_many_is_named(sh):
    assert sh("echo kept | { brood run -l -i none wc -c; cat; }").lines == ["0: 0", "kept"]
    sh("brood run -n 2 -i 2 cat", FAILURE).complained("cannot go to rank 2")

"""`brood doctor` passes a sound installation, and gives the fix for each fault."""

import os
import re

import pytest

CHECKS = [
    "release",
    "plugin",
    "plugstack",
    "lua",
    "settings",
    "ports",
    "nodes",
    "kernel",
    "binding",
    "spawn",
    "libpmix",
]


def found(done, mark, check, what, fix):
    assert re.search(rf"(?ms)^{mark} {check} .*{what}.*^ +fix: [^\n]*{fix}", done.out)


@pytest.mark.parametrize("launch", ["", "job", "job srun -N1 -n1"], ids=["outside", "in a job", "in a step"])
def test_a_sound_installation_passes_every_check(sh, launch):
    done = sh(f"{launch} brood doctor")
    assert [line.split()[:2] for line in done.lines] == [["ok", check] for check in CHECKS]
    assert "n1,n2" in done.out and f"Linux {os.uname().release}:" in done.out
    assert re.search(r"PMIx, with /usr/lib/\S*/libpmix\.so\S*$", done.out)


def test_a_full_cluster_is_reported_and_not_waited_for(sh):
    done = sh("salloc -Q --no-shell -N2 --exclusive; exits 1 brood doctor -t2; [ $(squeue -h | wc -l) = 1 ]")
    found(done, "FAIL", "nodes", "srun", "inside a job")


def test_options_go_to_srun(sh):
    assert "is the same on n2\n" in sh("brood doctor -- -N1 -w n2").out


def test_another_release_of_slurm_is_named(sh):
    sh.write("bin/srun", "#!/bin/sh\necho slurm 21.08.8")
    found(sh("PATH=$PWD/bin:$PATH brood doctor", 1), "FAIL", "release", "not 21.08.8", "SLURM_PREFIX")


def test_a_broken_script_and_a_bad_setting_are_both_named(sh):
    sh.write_conf("brood.lua", "function (")
    sh.write_conf("brood.conf", "Fanout=1")
    done = sh("brood doctor", 1)
    found(done, "FAIL", "lua", "brood.lua:1", "brood hooks check")
    found(done, "FAIL", "settings", "Fanout=1", "correct")


def test_a_required_line_in_an_included_file_and_a_missing_libpmix_are_warnings(sh, prefix):
    sh.write("stack/brood.conf", f"required {prefix}/lib/slurm/mpi_brood.so # ours\n")
    sh.write_conf("plugstack.conf", f"include {sh.dir}/stack/*.conf\n")
    done = sh("BROOD_PMIX_LIBRARY=/nonexistent/libpmix.so brood doctor")
    found(done, "warn", "plugstack", "required", "optional")
    found(done, "warn", "libpmix", "/nonexistent/libpmix.so", "install libpmix")


@pytest.mark.cluster(plugstack=False, conf=["SrunPortRange=61000-61039"])
def test_a_missing_line_and_a_narrow_port_range_are_warnings(sh):
    done = sh("brood doctor")
    found(done, "warn", "plugstack", "no line", "add `optional /.*mpi_brood.so`")
    found(done, "warn", "ports", "61000-61039", "widen")


def test_the_libpmix_that_is_set_is_named(sh):
    assert re.search(r"PMIx, with \S*/pmix6/lib/libpmix\S*$", sh("BROOD_PMIX_LIBRARY=$LIBPMIX6 brood doctor").out)


def test_a_kernel_that_is_too_old_is_a_warning(sh):
    """A task inherits its personality from slurmd, so this starts the probe by hand, under the name of Linux 2.6."""
    sh.write(
        "bin/srun",
        """
        #!/bin/bash
        [ "${*: -1}" != version ] || set -- "${@:1:$#-3}" setarch --uname-2.6 "${@: -3}"
        PATH=${PATH#*:} exec srun "$@"
    """,
    )
    found(sh("PATH=$PWD/bin:$PATH brood doctor"), "warn", "kernel", r"2\.6.* n1,n2 ", "4.18")


@pytest.mark.cluster(cpus=os.cpu_count() + 1, conf=["TaskPlugin=task/affinity"])
def test_binding_to_cpus_that_a_node_lacks_is_a_warning(sh):
    found(sh("brood doctor"), "warn", "binding", "more CPUs .* n1,n2", "slurmd -C")


@pytest.mark.cluster(plugin=False)
class TestWhereSlurmLacksThePlugin:
    def test_the_line_for_slurm_conf_is_given(self, sh, prefix):
        found(sh("brood doctor", 1), "FAIL", "plugin", "--mpi=list", f"PluginDir=/.*:{prefix}/lib/slurm ")

    def test_an_executable_from_cargo_install_says_how_to_get_it(self, sh):
        done = sh("install -D $PREFIX/bin/brood .cargo/bin/brood; .cargo/bin/brood doctor", 1)
        found(done, "FAIL", "plugin", "mpi_brood.so", "make install")
        sh(".cargo/bin/brood cluster true", 125).complained("mpi_brood.so", "make install")

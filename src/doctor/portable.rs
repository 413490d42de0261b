//! The checks of a build without the plugin, which has only `brood run`.

use super::host::{self, Config};
use super::{Report, Srun, failure, nodes};
use crate::os;
use crate::slurm::{self, Site};
use std::process::Command;

const NO_SPAWN: &str = "let the nodes reach this host, and each other, on the ports above";

pub fn run_checks(srun: &Srun, report: &mut Report) -> Option<()> {
    let own = std::env::current_exe();
    let own = own.map_err(|error| failure(os::describe(&error), "mount /proc"));
    let brood = report.need("release", own)?;
    let places = std::env::var_os("PATH").unwrap_or_default();
    let is_in_job = std::env::var_os("SLURM_JOB_ID").is_some();
    let has_slurm =
        is_in_job || std::env::split_paths(&places).any(|place| place.join("srun").is_file());
    let version = concat!("brood ", env!("CARGO_PKG_VERSION"), " without the plugin");
    if has_slurm {
        let fix = "put Slurm's commands on PATH, on a host that has its configuration";
        let release = srun.ask("srun", &["--version"]).map_err(|why| failure(why, fix));
        report.note("release", release.map(|release| format!("{version}, for {release}")))?;
        let config = report.need("controller", Config::read(srun))?;
        report.note("settings", host::settings(slurm::site()))?;
        report.note("ports", host::ports(&config))?;
    } else {
        report.note(
            "release",
            Ok(format!("{version}; PATH has no srun, so this host alone is checked")),
        );
        report.note("settings", host::settings(Ok(Site::local())))?;
    }

    let described = match has_slurm {
        true => srun.probe(&mut srun.step("none"), &brood, "version"),
        false => srun.probe(Command::new(&brood).arg("run"), &brood, "version"),
    };
    let survey = report.need("nodes", nodes::survey(described, &brood))?;
    report.note("nodes", survey.installation(&brood, None))?;
    // A keeper is its ranks' parent, so it needs no help to learn how they end.
    report.note("kernel", survey.kernels(true));

    let probe = |what| {
        let mut run = Command::new(&brood);
        if has_slurm && !is_in_job {
            run = srun.request("salloc");
            run.args(&srun.options).arg(&brood);
        }
        srun.probe(run.args(["run", "--ppn", "1"]).env("BROOD_PMI", "fd"), &brood, what)
    };
    report.note("spawn", nodes::spawn(probe("spawn"), NO_SPAWN))?;
    report.note("libpmix", nodes::libpmix(probe("pmix")))
}

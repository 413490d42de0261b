//! Which launcher brood's `mpiexec` hides. That is told by the names of files, and nothing is run.

use crate::model::mpi::Dialect;
use crate::model::shown;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub const VARIABLE: &str = "BROOD_MPIEXEC";

/// What each launcher is installed beside. Intel MPI has hydra's too, and Open MPI 4 has those of 5.
const COMPANIONS: [(&str, Dialect); 5] = [
    ("hydra_bstrap_proxy", Dialect::Intel),
    ("hydra_pmi_proxy", Dialect::Hydra),
    ("orterun", Dialect::OpenMpi4),
    ("prterun", Dialect::OpenMpi5),
    ("ompi_info", Dialect::OpenMpi5),
];

/// The launcher that brood stands in for.
pub struct Original {
    pub dialect: Dialect,
    /// Its executable, if that is how it was chosen.
    pub file: Option<PathBuf>,
}

/// `name` is what brood was called by, `choice` the value of [`VARIABLE`], and `search` that of `PATH`.
pub fn original(name: &str, choice: &[u8], search: &OsStr) -> Result<Original, String> {
    let hidden = || std::env::split_paths(search).find_map(|place| identify(&place.join(name)));
    if choice.is_empty() {
        return Ok(hidden().unwrap_or(Original { dialect: Dialect::Hydra, file: None }));
    }
    let is_chosen = |dialect: &Dialect| choice.eq_ignore_ascii_case(dialect.name().as_bytes());
    let dialect = Dialect::ALL.into_iter().find(is_chosen).ok_or_else(|| {
        let choice = shown(choice);
        format!("{VARIABLE}={choice} is not valid: give hydra, intel, openmpi4 or openmpi5")
    })?;
    Ok(Original { dialect, file: None })
}

/// Absent for another brood, and for a site's script, which hides the launcher in its turn.
fn identify(file: &Path) -> Option<Original> {
    // Most directories have none, which this finds out with one system call.
    let file = file.is_file().then(|| file.canonicalize().ok())??;
    let (place, name) = (file.parent()?, file.file_name()?.to_string_lossy());
    if name == "brood" || place.ends_with("libexec/brood") {
        return None;
    }
    // Several launchers may share a directory, as in /usr/bin, and then their own names tell.
    let is_hydra = name.contains("hydra") || name.contains("mpich");
    let is_open_mpi = name.contains("rterun") || name.contains("openmpi");
    let is_possible = |dialect: Dialect| match dialect {
        Dialect::Hydra | Dialect::Intel => !is_open_mpi,
        Dialect::OpenMpi4 => !is_hydra && name != "prterun",
        Dialect::OpenMpi5 => !is_hydra,
    };
    let mut companions = COMPANIONS.iter().filter(|(_, dialect)| is_possible(*dialect));
    let &(_, dialect) = companions.find(|(companion, _)| place.join(companion).exists())?;
    Some(Original { dialect, file: Some(file) })
}

/// Tools choose their options by the words that they find in this, so it has no other launcher's.
pub fn version(name: &str, dialect: Dialect) -> String {
    let (heading, whom) = match dialect {
        Dialect::Hydra => ("HYDRA build details:\n    Version: 5.0".into(), "MPICH's hydra"),
        Dialect::Intel => ("Intel(R) MPI Library for Linux* OS, Version 2021".into(), "Intel's"),
        Dialect::OpenMpi4 if name == "mpiexec" => ("mpiexec (OpenRTE) 4.1.0".into(), "Open MPI's"),
        Dialect::OpenMpi4 => (format!("{name} (Open MPI) 4.1.0"), "Open MPI's"),
        Dialect::OpenMpi5 => (format!("{name} (Open MPI) 5.0.0"), "Open MPI's"),
    };
    let version = env!("CARGO_PKG_VERSION");
    format!("{heading}\n\nThis is {name} (brood) {version}, which stands in for {whom}.\n")
}

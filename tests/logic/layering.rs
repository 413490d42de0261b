//! The rules of `docs/architecture.md` on which folder may use which.

use std::path::{Path, PathBuf};

/// A folder may use those on earlier lines.
const LAYERS: [&[&str]; 9] = [
    &["model"],
    &["wire"],
    &["engine", "os"],
    &["net", "pmix", "stacks"],
    &["slurm"],
    &["launch", "hooks"],
    &["hub", "node", "client"],
    &["plugin", "capi", "doctor", "cluster", "keeper", "pool", "run"],
    &["cli"],
];

/// What the folders that the simulator runs must do without.
const IMPURE: [&str; 8] = [
    "std::fs",
    "std::env",
    "std::process",
    "std::thread",
    "Instant",
    "SystemTime",
    "rustix",
    "mio::",
];

/// Each Rust file under a folder of `src`, with its code.
fn sources(folder: impl AsRef<Path>) -> Vec<(PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder);
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            found.push((path, code.collect::<Vec<_>>().join("\n")));
        }
    }
    found
}

/// The folders that some code names, as `crate::os::fd` or `crate::{os, slurm}` do.
fn folders_named(code: &str) -> Vec<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next()).collect()
}

#[test]
fn a_folder_uses_only_the_layers_below_it() {
    let layer = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    let mut offences = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name())).unwrap();
        let Some(name) = name.to_str().filter(|_| path.is_dir()) else { continue };
        let own = layer(name).unwrap_or_else(|| panic!("{name} has no layer"));
        for (file, code) in sources(name) {
            let above = |used: &&str| *used != name && layer(used) >= Some(own);
            let used = folders_named(&code).into_iter().filter(above);
            offences.extend(used.map(|used| format!("{} uses {used}", file.display())));
        }
    }
    assert_eq!(offences, Vec::<String>::new());
}

#[test]
fn the_engines_touch_nothing_outside_themselves_and_know_no_slurm_step() {
    for (file, code) in ["model", "wire", "engine"].into_iter().flat_map(sources) {
        let found = IMPURE.iter().chain(&["StepId"]).find(|word| code.contains(*word));
        assert_eq!(found, None, "{}", file.display());
    }
}

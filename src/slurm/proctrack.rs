//! Which processes of a step get the signals that Slurm sends it.
#![forbid(unsafe_code)]

use crate::model::Proctrack;
use crate::os;
use std::path::Path;

/// For a task, on its own node. False if only the tasks get them.
pub fn signals_descendants(proctrack: Proctrack) -> bool {
    match proctrack {
        Proctrack::Descendants => true,
        // The keeper's group has none of the ranks.
        Proctrack::Group => false,
        Proctrack::Cgroup => {
            // slurmstepd gives its tasks the path of the node's own configuration.
            let main = std::env::var_os("SLURM_CONF").unwrap_or_default();
            let text = os::read_text_file(&Path::new(&main).with_file_name("cgroup.conf"));
            signals_children(&String::from_utf8_lossy(&text.unwrap_or_default()))
        }
    }
}

/// Reads `SignalChildrenProcesses`, which Slurm has from 23.11, in a cgroup.conf.
fn signals_children(text: &str) -> bool {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    let words = lines.flat_map(|line| line.split([' ', '\t', '=', '"']));
    let words: Vec<_> =
        words.filter(|word| !word.is_empty()).map(str::to_ascii_lowercase).collect();
    let last = words.windows(2).rfind(|pair| pair[0] == "signalchildrenprocesses");
    last.is_some_and(|pair| ["yes", "up", "true", "1"].contains(&pair[1].as_str()))
}

#[test]
fn the_key_is_read_as_slurm_does() {
    for text in ["A=b\r\nSignalChildrenProcesses=yes\r\n", "signalchildrenprocesses = \"True\" # x"]
    {
        assert!(signals_children(text), "{text}");
    }
    for text in
        ["", "#SignalChildrenProcesses=yes", "SignalChildrenProcesses=no\nConstrainCores=yes"]
    {
        assert!(!signals_children(text), "{text}");
    }
}

//! What each node says of itself, and the checks on that.

use super::{Finding, failure, warning};
use crate::os;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::Path;

/// Tells the probe where Slurm looks for the plugin.
pub(super) const PLUGIN_VARIABLE: &str = "BROOD_DOCTOR_PLUGIN";

const OLDEST_KERNEL: (u32, u32) = (4, 18);

/// From this kernel on, a process that is not a rank's parent can learn its exit status.
const KERNEL_WITH_STATUS: (u32, u32) = (6, 15);

#[derive(Deserialize, Serialize)]
pub(super) struct Node {
    /// As slurm.conf has it.
    name: String,
    kernel: String,
    cpus: usize,
    has_plugin: bool,
}

impl Node {
    pub fn this() -> Self {
        let times = std::fs::read_to_string("/proc/stat").unwrap_or_default();
        let is_cpu = |line: &&str| line.starts_with("cpu") && !line.starts_with("cpu ");
        let plugin = std::env::var_os(PLUGIN_VARIABLE);
        Self {
            name: std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| os::hostname()),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpus: times.lines().filter(is_cpu).count(),
            has_plugin: plugin.is_some_and(|plugin| Path::new(&plugin).is_file()),
        }
    }

    fn is_before(&self, kernel: (u32, u32)) -> bool {
        let mut numbers = self.kernel.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        matches!((numbers.next(), numbers.next()), (Some(Ok(a)), Some(Ok(b))) if (a, b) < kernel)
    }
}

/// The nodes that a step has reached.
pub(super) struct Survey(Vec<Node>);

impl Survey {
    /// Takes the probes' lines, among whatever else `srun` has printed.
    pub fn read(text: &str) -> Self {
        Self(text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
    }

    /// The distinct values of the nodes that `pick` gives one for.
    fn list<'a>(&'a self, pick: impl Fn(&'a Node) -> Option<&'a str>) -> Option<String> {
        let values: BTreeSet<_> = self.0.iter().filter_map(pick).collect();
        (!values.is_empty()).then(|| Vec::from_iter(values).join(","))
    }

    fn names(&self, chosen: impl Fn(&Node) -> bool) -> Option<String> {
        self.list(|node| chosen(node).then_some(&node.name))
    }

    pub fn installation(&self, brood: &Path, plugin: Option<&Path>) -> Finding {
        let fix = "install all of this build of brood there, and restart slurmd";
        if let Some((plugin, names)) = plugin.zip(self.names(|node| !node.has_plugin)) {
            return Err(failure(format!("{} is missing on {names}", plugin.display()), fix));
        }
        let names = self.names(|_| true);
        let names = names.ok_or_else(|| failure("no node has described itself", fix))?;
        let lead = if plugin.is_some() { "the plugin is there, and " } else { "" };
        Ok(format!("{lead}{} is the same on {names}", brood.display()))
    }

    /// `has_line` says whether plugstack.conf lets slurmstepd tell how a rank ended.
    pub fn kernels(&self, has_line: bool) -> Finding {
        let kernels = self.list(|node| Some(&node.kernel)).unwrap_or_default();
        if let Some(names) = self.names(|node| node.is_before(OLDEST_KERNEL)) {
            let (major, minor) = OLDEST_KERNEL;
            let what = format!("Linux {kernels}: the kernel of {names} is older than any tested");
            return Err(warning(what, format!("run Linux {major}.{minor} or later there")));
        }
        match self.names(|node| !has_line && node.is_before(KERNEL_WITH_STATUS)) {
            Some(names) => Err(warning(
                format!("Linux {kernels}: a rank that crashes on {names} may lose its exit status"),
                "add brood's line to plugstack.conf, so that slurmstepd reports it",
            )),
            None => Ok(format!("Linux {kernels}: a rank's exit status is exact")),
        }
    }

    /// `plugins` is slurm.conf's `TaskPlugin`, and `counts` has a node and its `CPUs` on each line.
    #[cfg(any(feature = "plugin", test))]
    pub fn binding(&self, plugins: &str, counts: &str) -> Finding {
        let has = |name| plugins.split(',').any(|each| each.trim_start_matches("task/") == name);
        let overstated = |node: &Node| {
            let mut pairs = counts.lines().filter_map(|line| line.split_once(' '));
            pairs.any(|(name, cpus)| name == node.name && cpus.parse().is_ok_and(|n| node.cpus < n))
        };
        match (has("affinity"), has("cgroup"), self.names(overstated)) {
            (false, false, _) => Ok("no TaskPlugin binds: a rank may run on any CPU".into()),
            (_, _, Some(names)) => Err(warning(
                format!(
                    "slurm.conf states more CPUs than there are on {names}, so ranks share some"
                ),
                "take those nodes' lines from `slurmd -C`",
            )),
            (false, true, None) => Err(warning(
                "task/cgroup alone binds no rank to a core, and --cpu-bind has no effect",
                "set TaskPlugin=task/cgroup,task/affinity in slurm.conf, and restart the daemons",
            )),
            (true, _, None) => Ok("task/affinity binds, and each node has its stated CPUs".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(kernels: &[&str]) -> Survey {
        let node = |(index, kernel): (usize, &&str)| {
            let (name, kernel) = (format!("n{index}"), kernel.to_string());
            Node { name, kernel, cpus: 4, has_plugin: true }
        };
        Survey(kernels.iter().enumerate().map(node).collect())
    }

    fn warned(finding: Finding) -> Option<String> {
        finding.err().map(|problem| problem.what)
    }

    #[test]
    fn a_kernel_before_6_15_needs_the_line_and_one_before_4_18_is_named() {
        let mixed = survey(&["4.18.0-513.el8.x86_64", "6.15-rc1", "6.8.0-31-generic", "10.0"]);
        assert_eq!(warned(mixed.kernels(true)), None);
        assert!(warned(mixed.kernels(false)).unwrap().contains(" on n0,n2 may lose"));
        let old = survey(&["5.14.0", "3.10.0-1160.el7"]);
        assert!(warned(old.kernels(true)).unwrap().contains(" of n1 is older"));
    }

    #[test]
    fn binding_needs_task_affinity_and_true_counts() {
        let two = survey(&["6.1", "6.1"]);
        assert_eq!(warned(two.binding("task/none", "n0 8\nn1 8")), None);
        assert_eq!(warned(two.binding("cgroup,affinity", "n0 4\nn1 2\nn10 8")), None);
        assert!(warned(two.binding("task/affinity", "n0 4\nn1 8")).unwrap().contains(" on n1,"));
        assert!(warned(two.binding("task/cgroup", "n0 4")).unwrap().contains("--cpu-bind"));
    }
}

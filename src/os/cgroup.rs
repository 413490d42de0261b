//! What the kernel says of the memory of the Slurm step that this process is in.

use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

/// How many of the step's processes the OOM killer has ended, if Slurm confines its memory.
pub fn oom_kills() -> Option<u64> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    if let Some(step) = step_directory(&memberships, "memory") {
        // Version 1 counts a kill only in the victim's own cgroup.
        let tasks = std::fs::read_dir(&step).ok()?.flatten().map(|entry| entry.path());
        let counts = tasks.chain([step]).filter_map(|task| count(&task.join("memory.oom_control")));
        return Some(counts.sum());
    }
    count(&step_directory(&memberships, "")?.join("memory.events"))
}

/// The step's cgroup under a controller of version 1, or with no controller that of version 2.
fn step_directory(memberships: &str, controller: &str) -> Option<PathBuf> {
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    })?;
    let is_step = |path: &&Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step_"))
    };
    Some(Path::new(ROOT).join(controller).join(Path::new(own).ancestors().find(is_step)?))
}

fn count(file: &Path) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_cgroup_is_found_in_both_versions() {
        let one = "5:cpuset:/slurm/x\n4:memory:/slurm/uid_7/job_3/step_0/task_1\n0::/init.scope\n";
        let two = "0::/system.slice/slurmstepd.scope/job_3/step_0/user/task_1\n";
        let found = |text, controller| Some(step_directory(text, controller)?.into_os_string());
        assert_eq!(found(one, "memory").unwrap(), "/sys/fs/cgroup/memory/slurm/uid_7/job_3/step_0");
        assert_eq!(found(one, ""), None);
        assert_eq!(found(two, "memory"), None);
        assert_eq!(
            found(two, "").unwrap(),
            "/sys/fs/cgroup/system.slice/slurmstepd.scope/job_3/step_0"
        );
    }
}

//! What the user asks of a cluster.

use std::ffi::OsString;
use std::path::PathBuf;

/// Run a command on a throw-away cluster of real Slurm daemons
///
/// The cluster lives in private namespaces, needs no root, and ends with COMMAND. Its nodes are n1,
/// n2, ..., each with its own host name, /tmp and /dev/shm. COMMAND runs on the host "head".
///
/// The exit status is COMMAND's, 124 at the time limit, or 125 if the cluster did not start.
#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The number of nodes
    #[arg(short = 'N', long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub nodes: u16,

    /// The CPUs that each node claims to have
    #[arg(short, long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub cpus: u16,

    /// The pretended GPUs of each node, for --gres=gpu:N
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=64))]
    pub gpus: u8,

    /// Add a line to slurm.conf; it replaces the cluster's own line for the same key
    #[arg(short = 'x', long, value_name = "KEY=VALUE")]
    pub conf: Vec<String>,

    /// Add an attribute to every node's line in slurm.conf, such as Features=fast, or to one's,
    /// as in n2:Features=fast
    #[arg(long, value_name = "KEY=VALUE")]
    pub node_conf: Vec<String>,

    /// Copy a file, such as gres.conf or brood.conf, beside slurm.conf in /run/brood-cluster/etc
    #[arg(short, long)]
    pub file: Vec<PathBuf>,

    /// Leave the plugin out of plugstack.conf
    #[arg(long)]
    pub no_plugstack: bool,

    /// Leave the plugin out altogether
    #[arg(long)]
    pub no_plugin: bool,

    /// Where Slurm is installed
    #[arg(short, long, value_name = "PREFIX", default_value = env!("BROOD_SLURM_PREFIX"))]
    pub slurm: PathBuf,

    /// Keep slurm.conf and the daemons' logs in this directory
    #[arg(short, long, value_name = "DIR")]
    pub keep_logs: Option<PathBuf>,

    /// End the cluster after this time
    #[arg(short, long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    pub time_limit: Option<u32>,

    /// Give "head" a /tmp and /dev/shm of its own, like the nodes
    #[arg(long)]
    pub private_tmp: bool,

    /// Give each host a network of its own, joined by a bridge, and add the host "login"
    #[arg(long)]
    pub separate_hosts: bool,

    /// Join the separate hosts by IPv6 only
    #[arg(long, requires = "separate_hosts")]
    pub ipv6: bool,

    /// From inside a cluster with separate hosts: run COMMAND on another of its hosts
    #[arg(long, value_name = "HOST", conflicts_with_all = [
        "nodes", "cpus", "gpus", "conf", "node_conf", "file", "no_plugstack", "no_plugin",
        "slurm", "keep_logs", "time_limit", "private_tmp", "separate_hosts",
    ])]
    pub on: Option<String>,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Options {
    pub(super) fn node_names(&self) -> impl Iterator<Item = String> {
        (1..=self.nodes).map(|number| format!("n{number}"))
    }

    /// Every host but the head.
    pub(super) fn other_hosts(&self) -> Vec<String> {
        self.node_names().chain(self.separate_hosts.then(|| "login".into())).collect()
    }
}

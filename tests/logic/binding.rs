//! The choice of cores and GPUs, on nodes larger than a test machine.

use proptest::prelude::*;
use slurm_brood::engine::binding::{CoreRequest, Ledger};
use slurm_brood::model::placement::{Policy, Spelling, Words, read_lscpu};
use slurm_brood::model::{Binding, Cpu, GpuRule, Host, Share, TaskNeeds, gres};
use slurm_brood::os::cpus::Topology;

/// A node that numbers its threads as Linux does on x86: the first of every core, then the second.
struct Node {
    pool: Vec<Cpu>,
    host: Host,
    ledger: Ledger,
}

impl Node {
    fn new(sockets: u32, cores_each: u32, threads: u32) -> Self {
        let cores = sockets * cores_each;
        let cpu = |id| Cpu {
            id,
            core: id % cores,
            package: id % cores / cores_each * cores_each,
            ..Cpu::default()
        };
        let pool: Vec<_> = (0..cores * threads).map(cpu).collect();
        let host = Host { cpus: pool.len() as u32, ..Host::default() };
        Self { pool, host, ledger: Ledger::default() }
    }

    /// Takes a parent that Slurm has bound to these CPUs.
    fn parent(&mut self, cpus: &[u32], cores: u32) -> Policy {
        let binding = Binding { cpus: cpus.into(), cores, ..Binding::default() };
        self.ledger.take(&binding);
        Policy::like(&binding, &self.host)
    }

    fn children(&mut self, policy: &Policy, count: usize) -> Vec<Vec<u32>> {
        let request = CoreRequest { policy: policy.clone(), gpus: vec![Vec::new(); count] };
        let bindings = self.ledger.take_cores(&self.pool, &self.host, &request).unwrap();
        bindings.into_iter().map(|binding| binding.cpus).collect()
    }
}

#[test]
fn children_of_a_parent_on_a_whole_core_get_whole_cores_on_alternate_sockets() {
    let mut node = Node::new(2, 2, 2);
    let width = node.parent(&[0, 4], 1);
    assert_eq!(node.children(&width, 4), [[2, 6], [1, 5], [3, 7], [0, 4]]);
}

#[test]
fn children_of_a_parent_on_one_thread_share_a_core_only_when_none_is_free() {
    let mut node = Node::new(1, 2, 2);
    let width = node.parent(&[0], 1);
    assert_eq!(node.children(&width, 3), [[1], [2], [3]]);
}

#[test]
fn a_child_s_cores_lie_in_one_socket_where_they_fit_and_are_free_even_if_not() {
    let mut node = Node::new(2, 3, 1);
    let width = node.parent(&[0, 1], 2);
    assert_eq!(node.children(&width, 2), [[3, 4], [2, 5]]);
}

#[test]
fn a_parent_with_all_the_job_s_cpus_has_unbound_children_on_a_larger_node() {
    let (mut small, mut large) = (Node::new(1, 2, 1), Node::new(2, 4, 2));
    assert_eq!(large.children(&small.parent(&[0, 1], 2), 1), [[0; 0]]);
}

#[test]
fn a_parent_on_half_the_job_s_cores_is_bound_where_slurm_counts_no_threads() {
    let mut node = Node::new(1, 2, 2);
    node.host.cpus = 2;
    let width = node.parent(&[0, 2], 1);
    assert_eq!(node.children(&width, 1), [[1, 3]]);
}

#[test]
fn a_child_gets_its_cpus_per_task_on_a_node_without_threads() {
    let (mut threaded, mut plain) = (Node::new(1, 4, 2), Node::new(1, 8, 1));
    let width = threaded.parent(&[0, 4], 1);
    assert_eq!(plain.children(&width, 1), [[0]]);
    plain.host.needs = TaskNeeds { cpus: 2, ..TaskNeeds::default() };
    assert_eq!(plain.children(&width, 1), [[1, 2]]);
}

#[test]
fn gpus_go_to_each_rank_or_to_all_of_a_node_as_the_rule_says() {
    let mut ledger = Ledger::default();
    ledger.gpu_pool = vec![1, 4, 6];
    assert_eq!(ledger.take_gpus(&GpuRule::Shared(Share::PerNode(2)), 2, false), [[1, 4], [1, 4]]);
    assert_eq!(ledger.take_gpus(&GpuRule::Each { count: 1, tasks: 1 }, 3, false), [[6], [6], [1]]);
}

#[test]
fn a_lease_of_several_types_has_free_gpus_of_each() {
    let (mut ledger, rule) = (Ledger::default(), GpuRule::Each { count: 3, tasks: 1 });
    let asked = gres::asked(Some("a:1,v:2"), None);
    ledger.set_gpus(gres::pool("gpu:a:3(IDX:0-2),gpu:k:1(IDX:3),gpu:v:4(IDX:4-7)", &asked));
    assert_eq!(ledger.gpu_room(&rule, false), Some(2));
    assert_eq!(ledger.take_gpus(&rule, 3, false), [[0, 4, 5], [1, 6, 7], [2, 4, 5]]);
    assert!(gres::pool("gpu:a:3(IDX:0-2)", &asked).all.is_empty());
}

/// The CPUs of ranks that have these GPUs, on two packages of four cores with two GPUs each. The
/// first two GPUs are on the second package.
fn beside_gpus(node: &mut Node, (map_by, bind_to): (&str, &str), gpus: &[u32]) -> Vec<Vec<u32>> {
    node.pool.iter_mut().for_each(|cpu| cpu.gpus = if cpu.package == 0 { 0b1100 } else { 0b0011 });
    let [map_by, bind_to] = [map_by, bind_to].map(|it| (!it.is_empty()).then(|| it.into()));
    let words = Words { map_by, bind_to, ..Words::default() };
    let policy = words.read(Spelling::Brood, &|_| Err(String::new())).unwrap();
    let request = CoreRequest { policy, gpus: gpus.iter().map(|&gpu| vec![gpu]).collect() };
    let bindings = node.ledger.take_cores(&node.pool, &node.host, &request).unwrap();
    bindings.into_iter().map(|binding| binding.cpus).collect()
}

#[test]
fn ranks_are_on_the_packages_of_their_gpus_under_every_mapping() {
    for words in [
        ("", "core"),
        ("", "core:2"),
        ("", "package"),
        ("", "share"),
        ("", "gpu"),
        ("core", ""),
        ("package", "core"),
        ("slot:PE=2", ""),
        ("ppr:2:package:PE=2", ""),
    ] {
        let ranks = beside_gpus(&mut Node::new(2, 4, 1), words, &[0, 1, 2, 3]);
        let is_near = |(gpu, cpus): (u32, &Vec<u32>)| {
            !cpus.is_empty() && cpus.iter().all(|cpu| cpu / 4 != gpu / 2)
        };
        assert!((0..).zip(&ranks).all(is_near), "{words:?}: {ranks:?}");
    }
}

#[test]
fn a_free_core_comes_before_a_near_one() {
    let mut node = Node::new(2, 4, 1);
    node.parent(&[4, 5, 6], 3);
    assert_eq!(beside_gpus(&mut node, ("", "core"), &[0, 1]), [[7], [0]]);
}

#[test]
fn the_kernels_files_give_the_host_that_lscpu_prints() {
    let sys = std::env::temp_dir().join(format!("brood-sys-{}", std::process::id()));
    let write = |name: String, text: String| {
        let file = sys.join("devices/system").join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text + "\n").unwrap();
    };
    // The threads of the run of so many cores, out of 32, that has this CPU.
    let run = |cpu: u32, cores: u32| {
        let (first, last) = (cpu % 32 / cores * cores, cpu % 32 / cores * cores + cores - 1);
        format!("{first}-{last},{}-{}", first + 32, last + 32)
    };
    write("node/online".into(), "0-3".into());
    let mut lscpu = "# CPU,Core,Socket,Node,,L1d,L2,L3\n".to_owned();
    for cpu in 0..64 {
        write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), run(cpu, 1));
        write(format!("cpu/cpu{cpu}/topology/core_siblings_list"), run(cpu, 16));
        write(format!("node/node{}/cpulist", cpu % 32 / 8), run(cpu, 8));
        for (index, (level, cores)) in [(1, 1), (1, 1), (2, 2), (3, 4)].into_iter().enumerate() {
            write(format!("cpu/cpu{cpu}/cache/index{index}/level"), level.to_string());
            write(format!("cpu/cpu{cpu}/cache/index{index}/shared_cpu_list"), run(cpu, cores));
        }
        let [core, l2, l3, numa, package] = [1, 2, 4, 8, 16].map(|cores| cpu % 32 / cores);
        lscpu += &format!("{cpu},{core},{package},{numa},,{core},{l2},{l3}\n");
    }
    let found = Topology::under(sys.clone()).describe(&Vec::from_iter(0..64));
    std::fs::remove_dir_all(sys).unwrap();
    assert_eq!(Ok(found), read_lscpu(&lscpu));
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn no_core_is_shared_while_another_has_fewer_ranks(
        (sockets, cores_each, threads) in (1..4_u32, 2..7_u32, 1..3_u32),
        wide in 1..6_u32,
        count in 1..40_usize,
    ) {
        let (mut node, cores) = (Node::new(sockets, cores_each, threads), sockets * cores_each);
        let wide = wide.min(cores - 1);
        let own: Vec<_> = node.pool.iter().filter(|cpu| cpu.core < wide).map(|cpu| cpu.id).collect();
        let width = node.parent(&own, wide);
        let mut all = node.children(&width, count);
        prop_assert!(all.iter().all(|cpus| cpus.len() == own.len()));
        all.push(own);
        let load = |cpu: &Cpu| all.iter().filter(|cpus| cpus.contains(&cpu.id)).count();
        let loads: Vec<_> = node.pool.iter().map(load).collect();
        prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
    }
}

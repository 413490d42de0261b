//! The choice of cores and GPUs, on nodes larger than a test machine.

use proptest::prelude::*;
use slurm_brood::engine::binding::{CoreRequest, Ledger};
use slurm_brood::model::placement::Policy;
use slurm_brood::model::{Binding, Cpu, GpuRule, Host, Share, TaskNeeds};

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

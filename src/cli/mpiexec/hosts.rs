//! What each launcher makes of a list or a file of hosts, before the job's are known.

use super::line::Line;
use super::words::{Given, count};
use crate::engine::host_lists::{Listed, Order};
use crate::model::mpi::Dialect;
use crate::model::placement::{MapBy, Spelling, Words, intel};
use crate::model::{HostEntry, expand_range, limits, parse_host_entries, shown};
use crate::run::read_text;
use std::collections::HashMap;
use std::sync::Arc;

/// What a host file may say of a host besides, which only tells how to reach it or what it is made of.
const DESCRIPTIONS: &str = "user username user-name user_name port ifhn boards sockets cores \
                            sockets-per-board sockets_per_board cores-per-socket cores_per_socket";

/// The hosts that one program, or the variables, name.
#[derive(Clone, Default)]
pub struct Named {
    list: Vec<HostEntry>,
    file: Vec<HostEntry>,
    /// Whether that is Intel MPI's `-machinefile`.
    is_machine_file: bool,
}

impl Named {
    fn is_empty(&self) -> bool {
        self.list.is_empty() && self.file.is_empty()
    }
}

fn named<'a>(line: &'a mut Line, given: &Given) -> &'a mut Named {
    given.program.map_or(&mut line.default_hosts, |program| &mut line.hosts[program])
}

fn entries(text: &str) -> Result<Vec<HostEntry>, String> {
    let entries = parse_host_entries(text.as_bytes(), &expand_range)?;
    let mut keys = entries.iter().flat_map(|entry| &entry.others).map(|other| other.0.as_str());
    let is_known = |key: &&str| *key == "binding" || DESCRIPTIONS.split(' ').any(|it| it == *key);
    match keys.find(|key| !is_known(key)).map(|key| shown(key.as_bytes())) {
        Some(key) => Err(format!("in place of `{key}`, give slots, max_slots or binding")),
        None => Ok(entries),
    }
}

/// A default one may name no host.
fn file(name: &str, is_default: bool) -> Result<Vec<HostEntry>, String> {
    // hydra's name for no file.
    let text = if name == "HYDRA_USE_LOCALHOST" { "localhost".into() } else { read_text(name)? };
    let bad = |why: &str| format!("{} is not valid: {why}", shown(name.as_bytes()));
    let entries = entries(&text).map_err(|why| bad(&why))?;
    if entries.is_empty() && !is_default { Err(bad("it names no host")) } else { Ok(entries) }
}

pub fn take_list(line: &mut Line, given: &Given) -> Result<(), String> {
    let entries = Some(entries(&given.text())?).filter(|entries| !entries.is_empty());
    let adds = line.dialect != Dialect::Intel;
    let list = &mut named(line, given).list;
    list.retain(|_| adds);
    list.extend(entries.ok_or("it names no host")?);
    Ok(())
}

pub fn take_file(line: &mut Line, given: &Given) -> Result<(), String> {
    if given.program.is_none() && line.names_hosts {
        return Ok(());
    }
    let entries = file(&given.text(), given.program.is_none())?;
    let own = &mut named(line, given).file;
    own.retain(|_| given.program.is_some());
    own.extend(entries);
    Ok(())
}

pub fn take_machine_file(line: &mut Line, given: &Given) -> Result<(), String> {
    named(line, given).is_machine_file = true;
    take_file(line, given)
}

/// In a job, Open MPI has that job's hosts in place of it.
pub fn take_default_file(line: &mut Line, given: &Given) -> Result<(), String> {
    if line.is_in_job() || given.value() == "none" {
        return Ok(());
    }
    take_file(line, &Given { program: None, ..given.clone() })
}

/// Intel's `all` and `allcores` leave each host the job's slots.
pub fn set_per_node(line: &mut Line, text: &str) -> Result<(), String> {
    line.lists.per_node = if text.starts_with("all") { None } else { Some(count(text)?) };
    Ok(())
}

pub fn set_order(line: &mut Line, given: &Given) -> Result<(), String> {
    line.lists.order = match given.text().to_ascii_lowercase().as_str() {
        "ascending" | "up" => Order::FewestFirst,
        "descending" | "down" => Order::MostFirst,
        _ => return Err("give ascending or descending".into()),
    };
    Ok(())
}

/// Reads blocks of a first host, how many hosts, and the ranks of each; or else a host for each rank.
pub fn set_rank_map(line: &mut Line, given: &Given) -> Result<(), String> {
    let text = given.text().replace(' ', "");
    let bad = || format!("`{}` is not like (vector,(0,2,4)) or 0,0,1", shown(text.as_bytes()));
    let inner = text.strip_prefix("(vector,").map_or(Some(&text[..]), |it| it.strip_suffix(')'));
    let (mut rest, mut map) = (inner.ok_or_else(bad)?, Vec::new());
    while !rest.is_empty() {
        let block = rest.strip_prefix('(').and_then(|block| block.split_once(')'));
        let (numbers, after) = block.or(rest.split_once(',')).unwrap_or((rest, ""));
        let numbers: Result<Vec<u32>, _> = numbers.split(',').map(str::parse).collect();
        let (first, hosts, each) = match numbers.as_deref() {
            Ok(&[host]) => (host as usize, 1, 1),
            Ok(&[first, hosts, each]) if hosts > 0 && each > 0 => {
                (first as usize, hosts as usize, each)
            }
            _ => return Err(bad()),
        };
        if map.len() + hosts > limits::HOST_LIST {
            return Err(format!("it is over the limit of {} hosts", limits::HOST_LIST));
        }
        map.extend((first..first + hosts).map(|place| (place, each)));
        rest = after.strip_prefix(',').unwrap_or(after);
    }
    line.lists.rank_map = Some(map).filter(|map| !map.is_empty()).ok_or_else(bad)?;
    Ok(())
}

/// Gives the programs their lists. The placement has been read.
pub fn finish(line: &mut Line) -> Result<(), String> {
    let (dialect, is_in_job) = (line.dialect, line.is_in_job());
    let mut own = std::mem::take(&mut line.hosts);
    // The first program's hosts are the others' too, but for Open MPI's list.
    let mut shared = own[0].clone();
    shared.list.retain(|_| !dialect.is_open_mpi());
    if own[0].list.is_empty() || !dialect.is_open_mpi() {
        own[0] = Named::default();
    }
    if shared.is_empty() {
        shared = std::mem::take(&mut line.default_hosts);
    }
    if let Some(name) = line.placement.sequence_file() {
        shared = Named { file: file(&name, false)?, ..Named::default() };
    }

    let is_sequence = line.options.placement.map == Some(MapBy::Sequence);
    if is_sequence && shared.is_empty() && own.iter().any(Named::is_empty) {
        return Err("--map-by seq needs a line for each rank: give --hostfile".into());
    }
    for entry in own.iter().chain([&shared]).flat_map(|named| &named.file) {
        if let Some((_, text)) =
            entry.others.iter().map(Arc::as_ref).find(|(key, _)| key == "binding")
        {
            let words = Words { bind_to: Some(text.clone()), ..Words::default() };
            let policy = match text.contains('=') {
                true => intel::read(Some(text), &|_| None)?.unwrap_or_default(),
                false => words.read(Spelling::Hydra, &read_text)?,
            };
            line.options.placement.on_hosts.push((entry.name.clone(), policy));
        }
    }

    let lists = &mut line.lists;
    let per_node = lists.per_node;
    let read = |named: &Named| match is_sequence {
        true => Ok(listed(named.file.iter().chain(&named.list), |_| Some(1))),
        false => read(dialect, named, per_node),
    };
    lists.shared = read(&shared)?;
    lists.own = own.iter().map(read).collect::<Result<_, _>>()?;
    lists.takes_turns = !dialect.is_open_mpi() || per_node.is_some() || is_sequence;
    lists.is_capped = dialect.is_open_mpi() && is_in_job;
    let options = &line.options;
    let oversubscribe = options.oversubscribe.or(options.placement.oversubscribe);
    lists.is_strict = oversubscribe == Some(false);
    if lists.is_capped && oversubscribe == Some(true) {
        // In a job, Open MPI then heeds no max_slots.
        lists.own.iter_mut().flatten().chain(&mut lists.shared).for_each(|host| host.most = None);
    }
    if dialect == Dialect::OpenMpi4 && !lists.takes_turns && is_in_job {
        lists.order = Order::AsInJob;
    }
    Ok(())
}

fn listed<'a>(
    entries: impl IntoIterator<Item = &'a HostEntry>,
    count: impl Fn(&HostEntry) -> Option<u32>,
) -> Vec<Listed> {
    let listed = |entry: &HostEntry| Listed {
        name: entry.name.rsplit('@').next().unwrap_or_default().into(),
        count: if entry.name == "+e" { entry.count } else { count(entry) },
        most: entry.most,
    };
    entries.into_iter().map(listed).collect()
}

/// What each entry takes, in a turn or as its slots.
fn read(dialect: Dialect, named: &Named, per_node: Option<u32>) -> Result<Vec<Listed>, String> {
    let one_unless_said = |entry: &HostEntry| (!entry.takes_all).then(|| entry.count.unwrap_or(1));
    let Named { list, file, is_machine_file } = named;
    if !list.is_empty() && !file.is_empty() {
        if !dialect.is_open_mpi() {
            return Err("a list of hosts and a file of them are both given: keep one".into());
        }
        if let Some(other) = list.iter().find(|one| file.iter().all(|it| it.name != one.name)) {
            let name = shown(other.name.as_bytes());
            return Err(format!("host {name} is not in the host file: add it, or give only one"));
        }
    }
    let entries = if list.is_empty() { file } else { list };
    let mut times = HashMap::<&str, u32>::new();
    entries.iter().for_each(|entry| *times.entry(&entry.name).or_default() += 1);
    let mut listed = match dialect {
        Dialect::Intel if *is_machine_file => return Ok(listed(entries, one_unless_said)),
        Dialect::Intel => listed(entries, |_| None),
        Dialect::OpenMpi4 | Dialect::OpenMpi5 if list.is_empty() => listed(entries, |entry| {
            entry.count.or(entry.most).or((times[&entry.name[..]] > 1).then_some(1))
        }),
        _ => listed(entries, one_unless_said),
    };
    // A host's neighbouring entries are one, except in Intel MPI's list.
    if dialect != Dialect::Intel || list.is_empty() {
        listed.dedup_by(|next, first| {
            let is_same = next.name == first.name && first.name != "+e";
            if is_same {
                first.count = first.count.zip(next.count).map(|(a, b)| a.saturating_add(b));
            }
            is_same
        });
    }
    listed.iter_mut().for_each(|host| host.count = per_node.or(host.count));
    Ok(listed)
}

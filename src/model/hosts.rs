//! Host lists and host files, as MPICH, Open MPI and Slurm users write them.

use super::limits;
use super::text::{lines, shown};
use std::sync::Arc;

/// One host of a list, with the number of processes that it takes in a turn, if that was given.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HostSlots {
    pub name: String,
    pub count: Option<u32>,
}

/// One host of a list, with all that is said of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostEntry {
    pub name: String,
    pub count: Option<u32>,
    /// Whether its count is `*` or `auto`.
    pub takes_all: bool,
    /// Open MPI's `max_slots`.
    pub most: Option<u32>,
    /// Any other `key=value`, with the key in lower case. The hosts of a range share each.
    pub others: Vec<Arc<(String, String)>>,
}

/// Open MPI's keys for a host's slots. With `max` before or after, they are for the most.
const COUNTS: [&str; 3] = ["slots", "cpu", "count"];

/// Of other keys, for one host.
const MOST_KEYS: usize = 16;

/// Expands a Slurm host range such as `n[1-4]`; `None` if it is malformed.
pub type Expand<'a> = &'a dyn Fn(&str) -> Option<Vec<String>>;

/// An [`Expand`] for a process that lacks Slurm's own. The caller has bounded the count of names.
pub fn expand_range(range: &str) -> Option<Vec<String>> {
    let Some((prefix, rest)) = range.split_once('[') else {
        return (!range.contains(']')).then(|| vec![range.to_owned()]);
    };
    let (list, rest) = rest.split_once(']').filter(|_| !prefix.contains(']'))?;
    let (suffixes, mut names) = (expand_range(rest)?, Vec::new());
    for span in list.split(',') {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (width, numbers) = (first.len(), first.parse::<usize>().ok()?..=last.parse().ok()?);
        if numbers.is_empty() {
            return None;
        }
        for number in numbers {
            names.extend(suffixes.iter().map(|suffix| format!("{prefix}{number:0width$}{suffix}")));
        }
    }
    Some(names)
}

/// The names in a list that Slurm has written, such as `n[1-4],gpu7`.
pub fn node_names(list: &str) -> Option<Vec<String>> {
    let hosts = parse_hosts(list.as_bytes(), &expand_range).ok()?;
    Some(hosts.into_iter().map(|host| host.name).collect())
}

/// Reads `host`, `host:2`, `host slots=2` and `n[1-4]`, apart by commas, spaces or lines. `#` and
/// `//` start a comment.
pub fn parse_hosts(text: &[u8], expand: Expand) -> Result<Vec<HostSlots>, String> {
    let entries = parse_host_entries(text, expand)?;
    if entries.is_empty() {
        return Err("it names no host".into());
    }
    Ok(entries.into_iter().map(|HostEntry { name, count, .. }| HostSlots { name, count }).collect())
}

/// As [`parse_hosts`], with the launchers' other keys. There may be no host.
pub fn parse_host_entries(text: &[u8], expand: Expand) -> Result<Vec<HostEntry>, String> {
    let text = std::str::from_utf8(text).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text: save it as UTF-8")?;
    let numbered = lines(text).nth(1).is_some();
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(lines(text)) {
        let line = line.split('#').flat_map(|line| line.split("//")).next().unwrap_or_default();
        parse_line(line, expand, &mut hosts).map_err(|why| match numbered {
            true => format!("line {number}: {why}"),
            false => why,
        })?;
    }
    Ok(hosts)
}

fn parse_line(line: &str, expand: Expand, hosts: &mut Vec<HostEntry>) -> Result<(), String> {
    let tight = |text: &str, mark| text.split(mark).map(str::trim).collect::<Vec<_>>().join(mark);
    let line = tight(&tight(line, "="), ":");
    let mut bracketed = false;
    let words = line.split(|c: char| {
        bracketed = c == '[' || bracketed && c != ']';
        !bracketed && c.is_whitespace()
    });
    let words = words.flat_map(|word| {
        // The value of `binding` has commas of its own.
        let (has_own, mut bracketed) = (word.starts_with("binding="), false);
        word.split(move |c: char| {
            bracketed = c == '[' || bracketed && c != ']';
            !bracketed && !has_own && c == ','
        })
    });
    // Where the hosts of the word before begin.
    let mut previous = None;
    for word in words.filter(|word| !word.is_empty()) {
        let bad = |why: &str| format!("`{}` {why}", shown(word.as_bytes()));
        let count = |digits: &str| match digits.parse() {
            Ok(count @ 1..) => Ok(Some(count)),
            _ if digits == "*" || digits == "auto" => Ok(None),
            _ => Err(bad("needs a count of 1 or more")),
        };
        if let Some((key, value)) = word.split_once('=') {
            let first = previous.ok_or_else(|| bad("has no host before it"))?;
            let (key, named): (_, &mut [HostEntry]) =
                (key.to_ascii_lowercase(), &mut hosts[first..]);
            let of_most = key.strip_prefix("max").or(key.strip_suffix("max"));
            let other = Arc::new((key.clone(), value.to_owned()));
            for host in named {
                if COUNTS.contains(&key.as_str()) {
                    host.count = count(value)?;
                    host.takes_all = host.count.is_none();
                } else if of_most.is_some_and(|key| COUNTS.contains(&key.trim_matches(['-', '_'])))
                {
                    // Open MPI's word for no limit is 0.
                    host.most = if value == "0" { None } else { count(value)? };
                } else if host.others.len() < MOST_KEYS {
                    host.others.push(other.clone());
                } else {
                    return Err(bad("is one key too many"));
                }
            }
            continue;
        }
        let (range, count, takes_all) = match word.split_once(':') {
            Some((range, digits)) => (range, count(digits)?, count(digits)?.is_none()),
            None => (word, None, false),
        };
        // Counted first, so that a short list cannot take all memory.
        if hosts.len().saturating_add(names_in(range)) > limits::HOST_LIST {
            return Err(format!("it is over the limit of {} hosts", limits::HOST_LIST));
        }
        let names = match range.contains(['[', ']']) {
            true => expand(range).ok_or_else(|| bad("is not a host range such as n[1-4]"))?,
            false => vec![range.to_owned()],
        };
        previous = Some(hosts.len());
        let entry = |name| HostEntry { name, count, takes_all, ..HostEntry::default() };
        hosts.extend(names.into_iter().map(entry));
    }
    Ok(())
}

/// How many names a range such as `r[1-2]n[1-4,7]` stands for, if it is well formed.
fn names_in(range: &str) -> usize {
    let span = |text: &str| {
        let (first, last) = text.split_once('-')?;
        Some(last.trim().parse::<usize>().ok()?.saturating_sub(first.trim().parse().ok()?))
    };
    let lists = range.split('[').skip(1).filter_map(|rest| rest.split(']').next());
    let size = |list: &str| {
        let sizes = list.split(',').map(|part| span(part).unwrap_or(0).saturating_add(1));
        sizes.fold(0, usize::saturating_add)
    };
    lists.map(size).fold(1, usize::saturating_mul)
}

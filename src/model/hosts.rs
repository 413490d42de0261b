//! Host lists and host files, as MPICH, Open MPI and Slurm users write them.

use super::limits;
use super::text::{lines, shown};

/// One host of a list, with the number of processes that it takes in a turn, if that was given.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HostSlots {
    pub name: String,
    pub count: Option<u32>,
}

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

/// Reads `host`, `host:2`, `host slots=2` and `n[1-4]`, apart by commas, spaces or lines. `#`
/// starts a comment.
pub fn parse_hosts(text: &[u8], expand: Expand) -> Result<Vec<HostSlots>, String> {
    let text = std::str::from_utf8(text).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text: save it as UTF-8")?;
    let numbered = lines(text).nth(1).is_some();
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(lines(text)) {
        let line = line.split('#').next().unwrap_or_default();
        parse_line(line, expand, &mut hosts).map_err(|why| match numbered {
            true => format!("line {number}: {why}"),
            false => why,
        })?;
    }
    if hosts.is_empty() {
        return Err("it names no host".into());
    }
    Ok(hosts)
}

fn parse_line(line: &str, expand: Expand, hosts: &mut Vec<HostSlots>) -> Result<(), String> {
    let tight = |text: &str, mark| text.split(mark).map(str::trim).collect::<Vec<_>>().join(mark);
    let line = tight(&tight(line, "="), ":");
    let mut bracketed = false;
    let words = line.split(|c: char| {
        bracketed = c == '[' || bracketed && c != ']';
        !bracketed && (c == ',' || c.is_whitespace())
    });
    // Where the hosts of the word before begin.
    let mut previous = None;
    for word in words.filter(|word| !word.is_empty()) {
        let bad = |why: &str| format!("`{}` {why}", shown(word.as_bytes()));
        let count = |digits: &str| match digits.parse() {
            Ok(count @ 1..) => Ok(Some(count)),
            _ => Err(bad("needs a count of 1 or more")),
        };
        if let Some((key, value)) = word.split_once('=') {
            let first = previous.ok_or_else(|| bad("has no host before it"))?;
            // Launchers' other options, such as max_slots and binding, say nothing of placement.
            if ["slots", "cpu", "count"].contains(&key.to_ascii_lowercase().as_str()) {
                let count = count(value)?;
                let named: &mut [HostSlots] = &mut hosts[first..];
                named.iter_mut().for_each(|host| host.count = count);
            }
            continue;
        }
        let (range, count) = match word.split_once(':') {
            Some((range, digits)) => (range, count(digits)?),
            None => (word, None),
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
        hosts.extend(names.into_iter().map(|name| HostSlots { name, count }));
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

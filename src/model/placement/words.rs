//! The values of `--map-by`, `--rank-by`, `--bind-to` and their kin. Every launcher's are read under
//! every [`Spelling`], which decides only what they leave unsaid.

use super::{BindTo, Counted, CpuList, Level, MapBy, Parts, Policy, RankBy, rank_file};
use crate::model::{limits, parse_ranges, shown};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Spelling {
    /// `brood run`, and a spawn's info keys.
    #[default]
    Brood,
    Hydra,
    OpenMpi4,
    OpenMpi5,
}

/// The values as they were typed. Older options are other words for these: `--npersocket 2` is
/// `ppr:2:socket`, and `--bind-to-core` is `core`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Words {
    pub map_by: Option<String>,
    pub rank_by: Option<String>,
    pub bind_to: Option<String>,
    /// `--cpu-set` and `--cpu-list`.
    pub cpu_list: Option<String>,
    /// The name of a rank file.
    pub rank_file: Option<String>,
    /// `--cpus-per-proc`, which is `PE`.
    pub cpus_per_rank: Option<u32>,
    /// `--use-hwthread-cpus`: `PE` and lists count hardware threads, and not cores.
    pub counts_threads: bool,
    /// How many ranks the command line asks for in all, if it says.
    pub ranks: Option<u32>,
}

/// Gives the text of a file, or a whole sentence on why not.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Result<String, String>;

const PARTS: &str = "hwthread, core, l1cache, l2cache, l3cache, numa or package";

struct Reader {
    words: Words,
    spelling: Spelling,
    policy: Policy,
    /// Whether each rank takes one of the listed CPUs.
    is_ordered: bool,
    /// The value of `FILE=`.
    file: Option<String>,
    /// Whether ranks are to be numbered round the parts of all hosts.
    ranks_span: bool,
}

impl Words {
    /// With [`MapBy::Sequence`], the caller gives each entry of [`Words::sequence_file`], or else of
    /// the host list, one rank.
    pub fn read(&self, spelling: Spelling, read_file: ReadFile) -> Result<Policy, String> {
        let mut reader = Reader::new(self, spelling);
        let refuse = |verb: &'static str, text: &str| {
            let text = shown(text.as_bytes());
            move |why: String| format!("cannot {verb} `{text}`: {why}")
        };
        if let Some(text) = &self.map_by {
            reader.map_by(text).map_err(refuse("map by", text))?;
        }
        if let Some(text) = &self.bind_to {
            reader.bind_to(text).map_err(refuse("bind to", text))?;
        }
        if let Some(text) = &self.rank_by {
            reader.rank_by(text).map_err(refuse("rank by", text))?;
        }
        if let Some(text) = reader.words.cpu_list.clone() {
            let list = reader.cpu_list(&text).map_err(refuse("keep to the CPUs", &text))?;
            reader.policy.within = Some(list);
        }
        if let Some(name) = &reader.words.rank_file {
            reader.policy.pins =
                rank_file::read(&read_file(name)?, reader.unit()).map_err(|why| {
                    format!("rank file {} is not valid: {why}", shown(name.as_bytes()))
                })?;
        }
        reader.fill_in_binding()?;
        reader.fill_in_order();
        Ok(reader.policy)
    }

    /// The file in `seq:FILE=name`.
    pub fn sequence_file(&self) -> Option<String> {
        let mut reader = Reader::new(self, Spelling::default());
        reader.map_by(self.map_by.as_ref()?).ok()?;
        reader.file.filter(|_| reader.policy.map == Some(MapBy::Sequence))
    }
}

fn level(word: &str) -> Option<Level> {
    Some(match word {
        "hwthread" | "hwt" | "thread" => Level::Thread,
        "core" => Level::Core,
        "l1" | "l1cache" | "l1dcache" | "l1icache" | "l1ucache" => Level::L1,
        "l2" | "l2cache" | "l2dcache" | "l2icache" | "l2ucache" => Level::L2,
        "l3" | "l3cache" | "l3dcache" | "l3icache" | "l3ucache" => Level::L3,
        "numa" | "numanode" => Level::Numa,
        "package" | "socket" | "skt" => Level::Package,
        // Open MPI 4 writes `n` for a spawn's `npernode` and `pernode`.
        "node" | "n" | "machine" | "board" => Level::Node,
        _ => return None,
    })
}

pub(super) fn number(text: &str) -> Result<u32, String> {
    let number = text.trim().parse().ok().filter(|n| (1..=limits::SPAWN_PROCESSES).contains(n));
    number.ok_or_else(|| format!("`{}` is not a number of 1 or more", shown(text.as_bytes())))
}

/// Reads `0-3,8`, in its order.
pub(super) fn numbers(text: &str) -> Result<Vec<u32>, String> {
    let mut all = Vec::new();
    for range in text.split(',') {
        let some = parse_ranges(range.trim()).filter(|some| !some.is_empty());
        let bad = || format!("`{}` is not a list such as 0-3,8", shown(text.as_bytes()));
        all.extend(some.ok_or_else(bad)?);
        if all.len() > limits::CPU_LIST {
            return Err(format!("it is over the limit of {} CPUs", limits::CPU_LIST));
        }
    }
    Ok(all)
}

/// The words of a value, of which there is one at least. A comma within a list parts none.
fn split(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for mut rest in text.split(':') {
        let is_word = |after: &str| after.starts_with(|c: char| c.is_ascii_alphabetic());
        while let Some((at, _)) = rest.match_indices(',').find(|(at, _)| is_word(&rest[at + 1..])) {
            words.push(rest[..at].trim());
            rest = &rest[at + 1..];
        }
        words.push(rest.trim());
    }
    words
}

/// Hydra's `0+2,1-3,4x2`: a set for each rank, and `x` to repeat one.
fn users_lists(text: &str) -> Result<Vec<CpuList>, String> {
    let (mut lists, mut total) = (Vec::new(), 0);
    for entry in text.split(',') {
        let (set, times) = entry.split_once('x').unwrap_or((entry, "1"));
        let set = if set.is_empty() { Vec::new() } else { numbers(&set.replace('+', ","))? };
        let times = number(times)? as usize;
        total += set.len().max(1) * times;
        if total > limits::CPU_LIST {
            return Err(format!("it is over the limit of {} CPUs", limits::CPU_LIST));
        }
        lists.extend(std::iter::repeat_n(CpuList::Numbers(set), times));
    }
    Ok(lists)
}

impl Reader {
    fn new(words: &Words, spelling: Spelling) -> Self {
        let (words, policy) = (words.clone(), Policy::default());
        Self { words, spelling, policy, is_ordered: false, file: None, ranks_span: false }
    }

    /// What counts as one CPU.
    fn unit(&self) -> Level {
        if self.words.counts_threads { Level::Thread } else { Level::Core }
    }

    fn cpu_list(&self, text: &str) -> Result<CpuList, String> {
        let places = numbers(text)?;
        Ok(match self.spelling {
            Spelling::Brood => CpuList::Numbers(places),
            _ => CpuList::Counted(vec![Counted { package: None, level: self.unit(), places }]),
        })
    }

    fn map_by(&mut self, text: &str) -> Result<(), String> {
        let words = split(text);
        let (first, mut rest) = (words[0].to_ascii_lowercase(), &words[1..]);
        self.policy.map = match first.as_str() {
            "" | "rankfile" | "gpu" => None,
            "slot" => Some(MapBy::Slot),
            "node" => Some(MapBy::Node),
            "seq" => Some(MapBy::Sequence),
            "share" => Some(MapBy::Shares),
            "ppr" => {
                let [count, part, after @ ..] = rest else {
                    return Err("give a count and a part, as in ppr:2:package".into());
                };
                rest = after;
                let part = level(&part.to_ascii_lowercase());
                Some(MapBy::Per(number(count)?, part.ok_or(format!("give node, {PARTS}"))?))
            }
            word if word.starts_with("pe-list=") => {
                rest = &words;
                None
            }
            word => {
                let known = format!("give slot, node, ppr:N:PART, {PARTS}");
                Some(MapBy::Parts(Parts::one(level(word).ok_or(known)?)))
            }
        };
        rest.iter().try_for_each(|word| self.modify_mapping(word))?;
        if first == "rankfile" {
            let name = self.file.take().or(self.words.rank_file.take());
            self.words.rank_file = Some(name.ok_or("name the file, as in rankfile:FILE=ranks")?);
        } else if self.file.is_some() && self.policy.map != Some(MapBy::Sequence) {
            return Err("only rankfile and seq take a FILE".into());
        }
        Ok(())
    }

    fn modify_mapping(&mut self, word: &str) -> Result<(), String> {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        match (name.to_ascii_lowercase().as_str(), &mut self.policy.map) {
            ("pe", _) => self.words.cpus_per_rank = Some(number(value)?),
            ("pe-list", _) => self.words.cpu_list = Some(value.into()),
            ("file", _) => self.file = Some(value.into()),
            ("span", Some(MapBy::Parts(_))) => self.policy.spans = true,
            ("oversubscribe", _) => self.policy.oversubscribe = Some(true),
            ("nooversubscribe", _) => self.policy.oversubscribe = Some(false),
            ("hwtcpus", _) => self.words.counts_threads = true,
            ("corecpus", _) => self.words.counts_threads = false,
            ("ordered", _) => self.is_ordered = true,
            // Children are bound like their parents, and are never mapped like them.
            ("" | "span" | "noinherit", _) => {}
            ("inherit", _) => return Err("give a spawn the info key map_by for INHERIT".into()),
            ("nolocal", _) => return Err("name the hosts to use for NOLOCAL".into()),
            (_, Some(MapBy::Parts(parts))) if name.starts_with(|c: char| c.is_ascii_digit()) => {
                parts.count = number(word)?;
            }
            _ => return Err(unknown(word, "PE=N, SPAN, HWTCPUS or OVERSUBSCRIBE")),
        }
        Ok(())
    }

    fn bind_to(&mut self, text: &str) -> Result<(), String> {
        let text = text.to_ascii_lowercase();
        let words = split(&text);
        let mut rest = &words[1..];
        let mut bind = match words[0] {
            "none" => Some(BindTo::Nothing),
            "rr" => Some(BindTo::Numbered),
            "gpu" => Some(BindTo::Gpu),
            "share" => Some(BindTo::Mapped),
            "user" => {
                let lists = rest.split_off_first().ok_or("list the CPUs, as in user:0+1,2+3")?;
                Some(BindTo::Listed { lists: users_lists(lists)?, repeats: false })
            }
            "" | "cpu-list" | "cpulist" => None,
            word => {
                let part = level(word).ok_or(format!("give none, {PARTS}"))?;
                let is_for_task = self.spelling == Spelling::Brood && part <= Level::Core;
                Some(if is_for_task { BindTo::Task(part) } else { BindTo::Parts(Parts::one(part)) })
            }
        };
        for &word in rest {
            match (word, &bind) {
                ("overload-allowed" | "overload" | "if-supported", _) => {}
                ("no-overload", _) => self.policy.oversubscribe = Some(false),
                ("ordered", _) => self.is_ordered = true,
                ("report", _) => self.policy.reports = true,
                (_, &Some(BindTo::Task(level) | BindTo::Parts(Parts { level, .. })))
                    if word.starts_with(|c: char| c.is_ascii_digit()) =>
                {
                    bind = Some(BindTo::Parts(Parts { level, count: number(word)? }));
                }
                _ => return Err(unknown(word, "a count, overload-allowed or if-supported")),
            }
        }
        self.policy.bind = bind;
        Ok(())
    }

    fn rank_by(&mut self, text: &str) -> Result<(), String> {
        let text = text.to_ascii_lowercase();
        let words = split(&text);
        let mut rank = match words[0] {
            "slot" => RankBy::Slot,
            "fill" => RankBy::Fill,
            "node" => RankBy::Node { fills: false },
            "span" => {
                self.ranks_span = true;
                RankBy::Node { fills: false }
            }
            word => {
                let level = level(word).ok_or(format!("give slot, node, fill, span, {PARTS}"))?;
                RankBy::Part { level, spans: false }
            }
        };
        for &word in &words[1..] {
            match (word, &mut rank) {
                ("span", RankBy::Part { spans, .. }) => *spans = true,
                ("fill", RankBy::Part { .. }) => rank = RankBy::Fill,
                ("span" | "fill", _) => {}
                _ => return Err(unknown(word, "span or fill")),
            }
        }
        self.policy.rank = Some(rank);
        Ok(())
    }

    /// The part of a host that ranks are mapped to, if it is less than the whole.
    fn mapped_level(&self) -> Option<Level> {
        match self.policy.map? {
            MapBy::Parts(Parts { level, .. }) | MapBy::Per(_, level) => Some(level),
            _ => None,
        }
        .filter(|&level| level != Level::Node)
    }

    fn fill_in_binding(&mut self) -> Result<(), String> {
        let (unit, mapped) = (self.unit(), self.mapped_level());
        let policy = &mut self.policy;
        if let Some(count) = self.words.cpus_per_rank {
            let level = match policy.bind {
                None if mapped == Some(Level::Thread) => Level::Thread,
                None | Some(BindTo::Nothing) => unit,
                Some(BindTo::Task(level) | BindTo::Parts(Parts { level, .. }))
                    if level <= Level::Core =>
                {
                    level.min(unit)
                }
                _ => return Err("PE counts cores or threads: bind to one of those".into()),
            };
            policy.each = Some(Parts { level, count });
            policy.keeps_to_package = matches!(self.spelling, Spelling::Brood | Spelling::OpenMpi5);
            if policy.bind != Some(BindTo::Nothing) {
                policy.bind = policy.each.map(BindTo::Parts);
            }
        }
        if policy.bind.is_none() && policy.map == Some(MapBy::Shares) {
            policy.bind = Some(BindTo::Mapped);
        }
        if policy.within.is_some() && self.is_ordered && policy.bind.is_none() {
            policy.map.get_or_insert(MapBy::Slot);
            policy.bind = Some(BindTo::Parts(Parts::one(unit)));
        }
        if let Some(level) = mapped.filter(|_| self.spelling != Spelling::Hydra)
            && policy.bind.is_none()
        {
            let is_for_task = self.spelling == Spelling::Brood && level <= Level::Core;
            let bind = if is_for_task { BindTo::Task(level) } else { BindTo::Mapped };
            (policy.bind, policy.is_implied) = (Some(bind), true);
        }
        // Open MPI 4 gives each rank the whole list, whatever it is to be bound to.
        let takes_all =
            self.spelling == Spelling::OpenMpi4 && !self.is_ordered && policy.each.is_none();
        let is_unbound = matches!(policy.bind, None | Some(BindTo::Nothing));
        if policy.within.is_some() && (takes_all || is_unbound) {
            policy.bind = Some(BindTo::Parts(Parts::one(Level::Node)));
        }
        if policy.bind == Some(BindTo::Mapped) {
            policy.map.get_or_insert(MapBy::Shares);
        }
        Ok(())
    }

    fn fill_in_order(&mut self) {
        if let (None, Some(BindTo::Parts(bound))) = (self.policy.map, &self.policy.bind)
            && bound.level != Level::Node
        {
            let is_small = self.words.ranks.is_some_and(|ranks| ranks <= 2);
            self.policy.map = match self.spelling {
                Spelling::Brood => None,
                _ if self.policy.each.is_some() => Some(MapBy::Slot),
                Spelling::Hydra | Spelling::OpenMpi5 => Some(MapBy::Parts(*bound)),
                Spelling::OpenMpi4 if is_small => Some(MapBy::Parts(Parts::one(self.unit()))),
                Spelling::OpenMpi4 => Some(MapBy::Parts(Parts::one(Level::Numa))),
            };
        }
        let Some(level) = self.mapped_level() else { return };
        let policy = &mut self.policy;
        let round = RankBy::Part { level, spans: policy.spans || self.ranks_span };
        let goes_round = matches!(policy.map, Some(MapBy::Parts(_)));
        policy.rank = match (self.spelling, policy.rank) {
            _ if self.ranks_span => Some(round),
            (Spelling::OpenMpi5, None) if policy.spans => Some(round),
            (Spelling::OpenMpi5, None) => Some(RankBy::Fill),
            (Spelling::OpenMpi4, None) if goes_round => Some(RankBy::Part { level, spans: false }),
            (_, rank) => rank,
        };
    }
}

fn unknown(word: &str, known: &str) -> String {
    format!("in place of `{}`, give {known}", shown(word.as_bytes()))
}

//! Intel MPI's `I_MPI_PIN_DOMAIN` and its kin.

use super::words::{number, numbers};
use super::{BindTo, CpuList, Level, MapBy, Parts, Policy, RankBy};
use crate::model::shown;

/// The variables that [`read`] obeys, each with its key in `-binding`.
pub const VARIABLES: [(&str, &str); 6] = [
    (PIN, "pin"),
    (DOMAIN, "domain"),
    (ORDER, "order"),
    (CELL, "cell"),
    (LIST, "map"),
    (EXCLUDED, ""),
];

const PIN: &str = "I_MPI_PIN";
const DOMAIN: &str = "I_MPI_PIN_DOMAIN";
const ORDER: &str = "I_MPI_PIN_ORDER";
const CELL: &str = "I_MPI_PIN_CELL";
const LIST: &str = "I_MPI_PIN_PROCESSOR_LIST";
const EXCLUDED: &str = "I_MPI_PIN_PROCESSOR_EXCLUDE_LIST";

/// `binding` is the value of `-binding`, such as `pin=1;domain=socket`, which overrides the
/// variables. Those are the ranks', with `-genv`. Absent if nothing asks for pinning.
pub fn read(
    binding: Option<&str>,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Option<Policy>, String> {
    let mut given = Vec::new();
    for pair in binding.iter().flat_map(|text| text.split(';')).filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let known = VARIABLES.iter().find(|(_, known)| !known.is_empty() && *known == key.trim());
        let (name, _) = known.ok_or_else(|| {
            let pair = shown(pair.as_bytes());
            format!("cannot honour `{pair}` in -binding: give pin, domain, order, cell or map")
        })?;
        given.push((*name, value.to_owned()));
    }
    let value = |name: &str| {
        let own = given.iter().rfind(|(known, _)| *known == name).map(|(_, value)| value.clone());
        let value = own.or_else(|| variable(name))?.trim().to_ascii_lowercase();
        (!value.is_empty()).then_some(value)
    };
    if VARIABLES.iter().all(|(name, _)| value(name).is_none()) {
        return Ok(None);
    }
    let mut pinning = Pinning { policy: Policy::default(), order: None, is_on: true };
    // A list overrides a domain, and `I_MPI_PIN_ORDER` the order that either names.
    for name in [PIN, CELL, EXCLUDED, DOMAIN, LIST, ORDER] {
        let Some(text) = value(name).filter(|_| pinning.is_on) else { continue };
        pinning
            .take(name, &text, value("OMP_NUM_THREADS"))
            .map_err(|why| format!("cannot honour {name}={}: {why}", shown(text.as_bytes())))?;
    }
    Ok(pinning.is_on.then(|| pinning.finish()))
}

struct Pinning {
    policy: Policy,
    order: Option<Order>,
    is_on: bool,
}

#[derive(Clone, Copy)]
enum Order {
    Bunch,
    Compact,
    Spread,
    Scatter,
}

fn order(word: &str) -> Result<Order, String> {
    Ok(match word {
        "bunch" | "range" => Order::Bunch,
        "compact" => Order::Compact,
        "spread" => Order::Spread,
        "scatter" => Order::Scatter,
        _ => return Err("give bunch, compact, range, scatter or spread".into()),
    })
}

/// Reads `0xf0`, of any length.
fn mask(text: &str) -> Result<CpuList, String> {
    let digits = text.trim().trim_start_matches("0x").chars().rev().map(|c| c.to_digit(16));
    let digits: Option<Vec<_>> = digits.collect();
    let bits = digits.iter().flatten().flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1));
    let cpus: Vec<_> = (0..).zip(bits).filter(|&(_, bit)| bit == 1).map(|(cpu, _)| cpu).collect();
    if cpus.is_empty() {
        return Err(format!("`{}` is not a mask such as 0xf0", shown(text.as_bytes())));
    }
    Ok(CpuList::Numbers(cpus))
}

impl Pinning {
    fn take(&mut self, name: &str, text: &str, threads: Option<String>) -> Result<(), String> {
        match (name, text) {
            (PIN, "1" | "on" | "yes" | "enable" | "true") => {}
            (PIN, "0" | "off" | "no" | "disable" | "false") => self.is_on = false,
            (PIN, _) => return Err("give on or off".into()),
            (CELL, "core" | "unit") => self.policy.one_thread = text == "core",
            (CELL, _) => return Err("give core or unit".into()),
            (EXCLUDED, _) => self.policy.without = numbers(text)?,
            (ORDER, _) => self.order = Some(order(text)?),
            (DOMAIN, _) => self.domain(text, threads)?,
            _ => self.list(text)?,
        }
        Ok(())
    }

    fn domain(&mut self, text: &str, threads: Option<String>) -> Result<(), String> {
        if let Some(masks) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let lists = masks.split(',').map(mask).collect::<Result<_, _>>()?;
            self.policy.bind = Some(BindTo::Listed { lists, repeats: true });
            return Ok(());
        }
        let (size, layout) = text.split_once(':').unwrap_or((text, ""));
        self.order = match layout {
            "" | "platform" => None,
            "compact" => Some(Order::Compact),
            "scatter" => Some(Order::Scatter),
            _ => return Err("after the colon, give compact, platform or scatter".into()),
        };
        let sized = |text| number(text).map(|count| Parts { level: Level::Thread, count });
        let parts = match size {
            "auto" => None,
            // OpenMP takes a list, whose first number is for the outermost threads.
            "omp" => threads.as_deref().and_then(|list| list.split(',').next()).map(sized),
            "core" => Some(Ok(Parts::one(Level::Core))),
            "cache1" => Some(Ok(Parts::one(Level::L1))),
            "cache2" => Some(Ok(Parts::one(Level::L2))),
            "cache3" | "cache" => Some(Ok(Parts::one(Level::L3))),
            "numa" => Some(Ok(Parts::one(Level::Numa))),
            "socket" | "sock" => Some(Ok(Parts::one(Level::Package))),
            "node" => Some(Ok(Parts::one(Level::Node))),
            _ => Some(sized(size).map_err(|_| {
                "give auto, omp, a number, core, cache1 to cache3, numa, socket, node or [masks]"
                    .into()
            })),
        };
        self.policy.bind = parts.transpose()?.map(BindTo::Parts);
        Ok(())
    }

    fn list(&mut self, text: &str) -> Result<(), String> {
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            let lists = numbers(text)?.into_iter().map(|cpu| CpuList::Numbers(vec![cpu]));
            self.policy.bind = Some(BindTo::Listed { lists: lists.collect(), repeats: true });
            return Ok(());
        }
        let mut level = Level::Thread;
        self.policy.bind = None;
        for word in text.split(':').filter(|word| !word.is_empty()) {
            match word {
                "all" => {}
                "allcores" => self.policy.one_thread = true,
                "allsocks" | "allsockets" => level = Level::Package,
                _ => {
                    let known = "give CPUs as in 0-3,8, or all, allcores or allsocks, with map=";
                    self.order = Some(order(word.trim_start_matches("map=")).or(Err(known))?);
                }
            }
        }
        if text != "allcores" {
            self.policy.bind = Some(BindTo::Parts(Parts::one(level)));
        }
        Ok(())
    }

    fn finish(self) -> Policy {
        let bind = self.policy.bind.clone().unwrap_or(BindTo::Mapped);
        let level = if let BindTo::Parts(parts) = bind { Some(parts.level) } else { None };
        let (map, rank) = match (self.order.unwrap_or(Order::Bunch), level) {
            _ if matches!(bind, BindTo::Listed { .. }) => (MapBy::Slot, None),
            (Order::Scatter, _) => {
                (MapBy::Shares, Some(RankBy::Part { level: Level::Package, spans: false }))
            }
            (_, Some(Level::Package | Level::Node)) | (Order::Compact, Some(_)) => {
                (MapBy::Slot, None)
            }
            (Order::Spread, _) | (_, None) => (MapBy::Shares, None),
            (Order::Bunch, Some(Level::L3 | Level::Numa)) => {
                (MapBy::Parts(Parts::one(Level::Package)), Some(RankBy::Rounds))
            }
            (Order::Bunch, Some(_)) => (MapBy::Bunches, Some(RankBy::Rounds)),
        };
        Policy { map: Some(map), rank, bind: Some(bind), ..self.policy }
    }
}

//! `--help`, and the tables of docs/mpiexec.md.

use super::options::OPTIONS;
use super::row::{Effect, Row};
use crate::model::mpi::Dialect;

/// Where the descriptions begin.
const COLUMN: usize = 36;

/// An option as its launchers' manuals write it.
fn dashed(row: &Row, name: &str) -> String {
    let is_long = name.len() > 2 && !row.of.contains(['h', 'i']);
    format!("{}{name}", if is_long { "--" } else { "-" })
}

/// The dialect's own options, but for those that are refused.
pub fn text(name: &str, dialect: Dialect) -> String {
    let mut text = format!(
        "Usage: {name} [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...\n\n\
         This is brood's {name}, in the dialect `{}`. BROOD_MPIEXEC chooses another.\n\
         In a Slurm job it uses the job's nodes, and outside one this host. An option may start with\n\
         one dash or two, and those of the other launchers are taken too.\n",
        dialect.name()
    );
    for (heading, are_accepted) in [("Options", false), ("These have no effect", true)] {
        text += &format!("\n{heading}:\n");
        let mut said = "";
        for row in OPTIONS.iter().filter(|row| !matches!(row.effect, Effect::Refused)) {
            // A row that this follows may be another launcher's.
            said = if row.text == "The same" { said } else { row.text };
            if !row.is_of(dialect) || matches!(row.effect, Effect::Accepted) != are_accepted {
                continue;
            }
            let names: Vec<_> = row.names.split(' ').map(|name| dashed(row, name)).collect();
            let usage = format!("  {} {}", names.join(", "), row.values);
            let is_long = usage.len() >= COLUMN;
            text += &if is_long {
                format!("{}\n{:COLUMN$}", usage.trim_end(), "")
            } else {
                format!("{usage:COLUMN$}")
            };
            text += &format!("{said}\n");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::super::{parameters::PARAMETERS, row, variables::VARIABLES};
    use super::*;

    const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/mpiexec.md");
    const START: &str =
        "<!-- The rest is made from src/cli/mpiexec by `UPDATE_MANUAL=1 cargo test manual`. -->\n";

    fn table(title: &str, rows: &[Row], spell: fn(&Row, &str) -> String) -> String {
        let mut text = format!("\n### {title}\n");
        let kinds = [
            "Honoured | Of | Meaning",
            "Accepted | Of | Why it needs no effect",
            "Refused | Of | In its place",
        ];
        for (kind, heading) in kinds.iter().enumerate() {
            text += &format!("\n| {heading} |\n|---|---|---|\n");
            let is_of_kind = |row: &&Row| match row.effect {
                Effect::Accepted => kind == 1,
                Effect::Refused => kind == 2,
                _ => kind == 0,
            };
            for row in rows.iter().filter(is_of_kind) {
                let mut names: Vec<_> = row.names.split(' ').map(|name| spell(row, name)).collect();
                if kind == 0 && !row.values.is_empty() {
                    *names.last_mut().unwrap() += &format!(" {}", row.values);
                }
                let meaning = match row.effect {
                    Effect::As(name) => {
                        format!(
                            "`{}`",
                            dashed(row::find(OPTIONS, name, Dialect::OpenMpi4).unwrap(), name)
                        )
                    }
                    _ => row.text[..1].to_uppercase() + &row.text[1..].replace('<', "\\<"),
                };
                let meaning = if kind == 0 && !row.text.is_empty() {
                    row.text.replace('<', "\\<")
                } else {
                    meaning
                };
                let of: Vec<_> = row.of.to_uppercase().chars().map(String::from).collect();
                let names = names.join("`, `").replace('|', "\\|");
                text += &format!("| `{names}` | {} | {meaning} |\n", of.join(" "));
            }
        }
        text
    }

    #[test]
    fn the_manual_has_the_tables_that_the_code_uses() {
        let plain = |_: &Row, name: &str| name.to_owned();
        let tables = table("Options", OPTIONS, dashed)
            + &table("Variables", VARIABLES, plain)
            + &table("MCA parameters", PARAMETERS, plain);
        let manual = std::fs::read_to_string(MANUAL).unwrap();
        let (written, made) = manual.split_once(START).unwrap();
        if std::env::var_os("UPDATE_MANUAL").is_some() {
            return std::fs::write(MANUAL, format!("{written}{START}{tables}")).unwrap();
        }
        assert!(made == tables, "run `UPDATE_MANUAL=1 cargo test manual`");
    }

    #[test]
    fn no_launcher_has_two_options_of_one_name() {
        for dialect in Dialect::ALL {
            let own = OPTIONS.iter().filter(|row| row.is_of(dialect));
            let mut names: Vec<_> = own.flat_map(|row| row.names.split(' ')).collect();
            names.sort_unstable();
            assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None, "{dialect:?}");
        }
    }
}

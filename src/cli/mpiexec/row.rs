//! A row of the tables of options, variables and MCA parameters.

use super::line::Line;
use super::words::Given;
use crate::model::mpi::Dialect;

/// The error need not name the option.
pub type Action = fn(&mut Line, &Given) -> Result<(), String>;

pub struct Row {
    /// The launchers that have it: `h` for hydra, `i` for Intel MPI, and `4` and `5` for Open MPI.
    pub of: &'static str,
    /// Apart by spaces, and without dashes. One that ends in `*` is the start of several.
    pub names: &'static str,
    /// A word for each value that follows. A variable without one is a switch.
    pub values: &'static str,
    /// What it does or, if it is refused, what to do in its place.
    pub text: &'static str,
    pub effect: Effect,
}

#[derive(Clone, Copy)]
pub enum Effect {
    /// It holds for the whole world, so two programs cannot differ in it.
    World(Action),
    /// Each program may have its own.
    Program(Action),
    /// As that, but it sets variables or parameters, which any other option overrides.
    Early(Action),
    /// It stands for the option of this name.
    As(&'static str),
    /// It is dealt with while the words are read.
    Reading,
    /// It only says how to reach nodes, or asks for what is so anyway.
    Accepted,
    Refused,
}

pub const fn row(
    of: &'static str,
    names: &'static str,
    values: &'static str,
    text: &'static str,
    effect: Effect,
) -> Row {
    Row { of, names, values, text, effect }
}

impl Row {
    pub fn is_of(&self, dialect: Dialect) -> bool {
        self.of.contains(match dialect {
            Dialect::Hydra => 'h',
            Dialect::Intel => 'i',
            Dialect::OpenMpi4 => '4',
            Dialect::OpenMpi5 => '5',
        })
    }

    pub fn has(&self, name: &str) -> bool {
        let is_start = |own: &str| own.strip_suffix('*').is_some_and(|own| name.starts_with(own));
        self.names.split(' ').any(|own| own == name || is_start(own))
    }

    /// The name that it is known by in the code.
    pub fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }
}

/// The dialect's own row of this name, or else its nearest kin's, or else any launcher's.
pub fn find(table: &'static [Row], name: &str, dialect: Dialect) -> Option<&'static Row> {
    let is_kin = |row: &Row| row.of.contains(['4', '5']) == dialect.is_open_mpi();
    table.iter().filter(|row| row.has(name)).min_by_key(|row| (!row.is_of(dialect), !is_kin(row)))
}

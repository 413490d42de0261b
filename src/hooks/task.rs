//! The `brood` functions with which a hook reads and changes its task.

use crate::model::split_pair;
use bytes::Bytes;
use mlua::{BString, Error, Lua, LuaString, Result, Table, Value};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Linux's limit on one argument or variable, less the margin that Slurm keeps.
const TEXT_BYTES: usize = (128 << 10) - 2;

/// All the text that one call passes to these functions, which Lua's memory limit does not cover.
const TOTAL_BYTES: usize = 2 << 20;

pub struct Task {
    pub argv: Vec<Bytes>,
    /// As `NAME=value`.
    pub environment: Vec<Bytes>,
}

/// What a hook wants done to its task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// `None` removes the variable.
    pub environment: BTreeMap<Bytes, Option<Bytes>>,
    /// Replaces the task's argv.
    pub command: Option<Vec<Bytes>>,
    /// Goes before that argv, or before the task's own.
    pub wrapper: Vec<Bytes>,
}

pub struct TaskState {
    argv: Vec<Bytes>,
    environment: BTreeMap<Bytes, Bytes>,
    spent: usize,
    pub changes: Changes,
}

/// The variables in a list of `NAME=value`. Of a name that stands twice, the last counts.
pub fn variables(entries: &[Bytes]) -> BTreeMap<Bytes, Bytes> {
    entries.iter().filter_map(split_pair).collect()
}

pub fn to_list(lua: &Lua, items: &[Bytes]) -> Result<Table> {
    lua.create_sequence_from(items.iter().map(|item| BString::from(&item[..])))
}

pub fn to_map(lua: &Lua, pairs: &BTreeMap<Bytes, Bytes>) -> Result<Table> {
    lua.create_table_from(pairs.iter().map(|(k, v)| (BString::from(&k[..]), BString::from(&v[..]))))
}

/// A string or a number from the script, as it can stand in an argv or an environment. `spent`
/// counts what the call has handed over so far.
pub fn text(lua: &Lua, value: Value, what: &str, spent: &mut usize) -> Result<Bytes> {
    let bad = |why: &str| Err(Error::runtime(format!("{what} {why}")));
    let kind = value.type_name();
    let Some(text) = lua.coerce_string(value)? else {
        return bad(&format!("must be a string, not {kind}"));
    };
    let text = text.as_bytes();
    *spent += text.len() + 1;
    if text.contains(&0) {
        bad("holds a NUL byte")
    } else if text.len() > TEXT_BYTES {
        bad("is longer than 128 KiB")
    } else if *spent > TOTAL_BYTES {
        bad("takes this call's changes beyond 2 MiB")
    } else {
        Ok(Bytes::copy_from_slice(&text))
    }
}

pub fn check_name(name: &[u8]) -> Result<()> {
    if name.is_empty() || name.contains(&b'=') {
        return Err(Error::runtime("a variable's name must not be empty or hold `=`"));
    }
    Ok(())
}

impl TaskState {
    fn command(&mut self, lua: &Lua, list: Value) -> Result<Vec<Bytes>> {
        let bad = || Error::runtime(r#"give a program and its arguments, as in {"nice", "-n5"}"#);
        let list = list.as_table().ok_or_else(bad)?;
        let word = |index| text(lua, list.raw_get(index)?, "an argument", &mut self.spent);
        let words: Vec<_> = (1..=list.raw_len()).map(word).collect::<Result<_>>()?;
        // Slurm would take a final slash for a directory of `--bcast`.
        let program = words.first().filter(|name| !name.is_empty() && !name.ends_with(b"/"));
        if program.is_none() { Err(bad()) } else { Ok(words) }
    }

    fn set(&mut self, lua: &Lua, name: Value, value: Value) -> Result<()> {
        let name = text(lua, name, "a variable's name", &mut self.spent)?;
        check_name(&name)?;
        let value = (!value.is_nil()).then(|| text(lua, value, "a value", &mut self.spent));
        let value = value.transpose()?;
        match &value {
            Some(value) if name.len() + value.len() >= TEXT_BYTES => {
                return Err(Error::runtime("a variable is longer than 128 KiB"));
            }
            Some(value) => self.environment.insert(name.clone(), value.clone()),
            None => self.environment.remove(&name),
        };
        self.changes.environment.insert(name, value);
        Ok(())
    }
}

/// Fills `brood` with functions that refuse, for a hook that has no task.
pub fn install_refusals(lua: &Lua, brood: &Table) -> Result<()> {
    for name in ["argv", "environ", "getenv", "setenv", "wrap", "exec"] {
        let refuse = move |_: &Lua, ()| -> Result<()> {
            let hooks = "slurm_runtime_task_init and slurm_runtime_run";
            Err(Error::runtime(format!("brood.{name} works only in {hooks}")))
        };
        brood.set(name, lua.create_function(refuse)?)?;
    }
    Ok(())
}

pub fn install(lua: &Lua, brood: &Table, task: Task) -> Result<Rc<RefCell<TaskState>>> {
    let environment = variables(&task.environment);
    let state = TaskState { argv: task.argv, environment, spent: 0, changes: Changes::default() };
    let shared = Rc::new(RefCell::new(state));

    let state = shared.clone();
    let argv = move |lua: &Lua, ()| {
        let TaskState { argv, changes, .. } = &*state.borrow();
        to_list(lua, &[&changes.wrapper[..], changes.command.as_ref().unwrap_or(argv)].concat())
    };
    brood.set("argv", lua.create_function(argv)?)?;

    let state = shared.clone();
    let environ = move |lua: &Lua, ()| to_map(lua, &state.borrow().environment);
    brood.set("environ", lua.create_function(environ)?)?;

    let state = shared.clone();
    let getenv = move |_: &Lua, name: LuaString| {
        Ok(state.borrow().environment.get(&*name.as_bytes()).map(|value| BString::from(&value[..])))
    };
    brood.set("getenv", lua.create_function(getenv)?)?;

    let state = shared.clone();
    let setenv = move |lua: &Lua, (name, value)| state.borrow_mut().set(lua, name, value);
    brood.set("setenv", lua.create_function(setenv)?)?;

    let state = shared.clone();
    let wrap = move |lua: &Lua, list| {
        let state = &mut *state.borrow_mut();
        let words = state.command(lua, list)?;
        state.changes.wrapper.splice(..0, words);
        Ok(0)
    };
    brood.set("wrap", lua.create_function(wrap)?)?;

    let state = shared.clone();
    let exec = move |lua: &Lua, list| {
        let state = &mut *state.borrow_mut();
        state.changes.command = Some(state.command(lua, list)?);
        state.changes.wrapper.clear();
        Ok(0)
    };
    brood.set("exec", lua.create_function(exec)?)?;
    Ok(shared)
}

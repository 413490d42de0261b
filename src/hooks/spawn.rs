//! A spawn request as the table that `brood_spawn` gets, and back.

use super::task::{check_name, text, to_list, to_map, variables};
use crate::model::{Command, Proc, SpawnRequest, join_pair};
use bytes::Bytes;
use mlua::{BString, Error, Lua, Result, Table, Value};
use std::collections::BTreeMap;

pub fn to_table(lua: &Lua, request: &SpawnRequest, parent: Proc) -> Result<Table> {
    let commands = lua.create_table()?;
    for command in &request.commands {
        let table = lua.create_table()?;
        table.set("program", BString::from(&command.program[..]))?;
        table.set("arguments", to_list(lua, &command.arguments)?)?;
        table.set("processes", command.processes)?;
        table.set("info", to_map(lua, &command.info.iter().cloned().collect())?)?;
        table.set("environment", to_map(lua, &variables(&command.environment))?)?;
        commands.push(table)?;
    }
    let table = lua.create_table()?;
    table.set("step", parent.world.to_string())?;
    table.set("rank", parent.rank)?;
    table.set("directory", BString::from(&request.directory[..]))?;
    table.set("environment", to_map(lua, &variables(&request.environment))?)?;
    table.set("commands", commands)?;
    Ok(table)
}

/// The request's commands, with the sizes, info and environments that the script left in `table`.
pub fn from_table(lua: &Lua, table: &Table, request: &SpawnRequest) -> Result<Vec<Command>> {
    let bad = |why: &str| Error::runtime(format!("brood_spawn must {why}"));
    let listed: Value = table.raw_get("commands")?;
    let listed = listed.as_table().filter(|list| list.raw_len() == request.commands.len());
    let listed = listed.ok_or_else(|| bad("not add or remove commands"))?;
    let mut commands = request.commands.clone();
    let mut spent = 0;
    for (index, command) in commands.iter_mut().enumerate() {
        let table: Value = listed.raw_get(index + 1)?;
        let table = table.as_table().ok_or_else(|| bad("leave each command a table"))?;
        let program = table.raw_get::<BString>("program");
        let arguments = table.raw_get::<Table>("arguments");
        if !program.is_ok_and(|program| program[..] == command.program[..])
            || !arguments.is_ok_and(|list| holds(&list, &command.arguments))
        {
            return Err(bad("not change a program or its arguments"));
        }
        command.processes = (lua.coerce_integer(table.raw_get("processes")?)?)
            .ok_or_else(|| bad("leave `processes` a whole number"))?;

        let mut read = |field: &str, before| match table.raw_get(field)? {
            Value::Table(map) => changed(lua, &map, before, field, &mut spent),
            _ => Err(bad(&format!("leave `{field}` a table"))),
        };
        if let Some(info) = read("info", command.info.iter().cloned().collect())? {
            command.info = info.into_iter().collect();
        }
        if let Some(environment) = read("environment", variables(&command.environment))? {
            environment.keys().try_for_each(|name| check_name(name))?;
            command.environment = environment.iter().map(|(k, v)| join_pair(k, v)).collect();
        }
    }
    Ok(commands)
}

fn holds(list: &Table, items: &[Bytes]) -> bool {
    let same = |(index, item): (usize, &Bytes)| {
        list.raw_get::<BString>(index + 1).is_ok_and(|listed| listed[..] == item[..])
    };
    list.raw_len() == items.len() && items.iter().enumerate().all(same)
}

/// The pairs in `map`, unless they are as `before`. Only new ones are held to the size limits.
fn changed(
    lua: &Lua,
    map: &Table,
    before: BTreeMap<Bytes, Bytes>,
    field: &str,
    spent: &mut usize,
) -> Result<Option<BTreeMap<Bytes, Bytes>>> {
    let mut after = BTreeMap::new();
    for pair in map.pairs::<Value, Value>() {
        let (key, value) = pair?;
        let old = key.as_string().and_then(|key| before.get_key_value(&*key.as_bytes()));
        match old.filter(|(_, old)| value.as_string().is_some_and(|new| *new.as_bytes() == **old)) {
            Some((key, value)) => after.insert(key.clone(), value.clone()),
            None => after.insert(
                text(lua, key, &format!("a key in `{field}`"), spent)?,
                text(lua, value, &format!("a value in `{field}`"), spent)?,
            ),
        };
    }
    Ok((after != before).then_some(after))
}

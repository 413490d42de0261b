//! PMI-1: lines of `key=value`, apart by spaces. No client escapes what it sends.

use super::fields::{self, Fields};
use super::{Form, Incoming};
use crate::model::{Command, Group, Lifetime, Protocol, Reply, Request, SpawnRequest, Value};
use crate::model::{limits, shown, split_pair};
use crate::wire::Malformed;
use bytes::Bytes;
use std::io::Write;

#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    /// What a client at `PMI_PORT` opens with.
    InitAck,
    Init {
        version: u8,
        subversion: u8,
    },
    Maxes,
    Appnum,
    Name,
    Universe,
    Put,
    Get,
    Barrier {
        tag: u32,
    },
    Publish,
    Unpublish,
    Lookup,
    Spawn,
    Finalize,
    Abort,
    Unknown,
}

/// A word without `=` belongs to the value before it, and the last field of a put, a publish or
/// an abort runs to the end of the line.
fn parse(line: &Bytes) -> Fields {
    let mut fields = Fields(Vec::with_capacity(4));
    let (mut start, mut value_start) = (0, 0);
    for word in line.split(|&byte| byte == b' ') {
        let end = start + word.len();
        if let Some((key, value)) = split_pair(&line.slice(start..end)) {
            value_start = end - value.len();
            let last = match &key[..] {
                b"value" => fields.find("key").is_some(),
                b"port" => fields.find("service").is_some(),
                b"message" | b"error_msg" => true,
                _ => false,
            };
            fields.0.push((key, if last { line.slice(value_start..) } else { value }));
            if last {
                break;
            }
        } else if let Some((_, value)) = fields.0.last_mut().filter(|_| !word.is_empty()) {
            *value = line.slice(value_start..end);
        }
        start = end + 1;
    }
    fields
}

pub fn decode(line: &Bytes) -> Result<Incoming, Malformed> {
    let fields = parse(line);
    let command = fields.text("cmd")?;
    let refuse = |verb, what| Ok(Incoming { request: Err(what), form: Form::V1(verb) });
    let (verb, request) = match &command[..] {
        b"init" => match fields.number::<i32>("pmi_version")? {
            1 => (Verb::Init { version: 1, subversion: 1 }, Request::Init(Protocol::Pmi1)),
            2 => (Verb::Init { version: 2, subversion: 0 }, Request::Init(Protocol::Pmi2)),
            other => {
                let offer = Verb::Init { version: 2, subversion: 0 };
                return refuse(offer, format!("init pmi_version={other}"));
            }
        },
        b"initack" => (Verb::InitAck, Request::Identify),
        b"get_maxes" => (Verb::Maxes, Request::Identify),
        b"get_appnum" => (Verb::Appnum, Request::Identify),
        b"get_my_kvsname" => (Verb::Name, Request::Identify),
        b"get_universe_size" => (Verb::Universe, Request::Identify),
        b"put" => {
            (Verb::Put, Request::Put { key: fields.text("key")?, value: fields.text("value")? })
        }
        b"get" => {
            let world = fields.find("kvsname").unwrap_or_default();
            (Verb::Get, Request::Get { world, key: fields.text("key")? })
        }
        b"barrier_in" => {
            let text = fields.find("group").unwrap_or(Bytes::from_static(b"WORLD"));
            let bad = || Malformed(format!("group={} is not a group", shown(&text)));
            let (group, tag) = parse_group(&text).ok_or_else(bad)?;
            (Verb::Barrier { tag }, Request::Barrier { group, tag })
        }
        b"publish_name" => {
            let names = vec![(fields.text("service")?, Value::Text(fields.text("port")?))];
            (Verb::Publish, Request::Publish { names, lifetime: Lifetime::Step })
        }
        b"unpublish_name" => (Verb::Unpublish, Request::Unpublish(vec![fields.text("service")?])),
        b"lookup_name" => {
            let keys = vec![fields.text("service")?];
            (Verb::Lookup, Request::Lookup { keys, wait_for: 0, timeout: None })
        }
        b"finalize" => (Verb::Finalize, Request::Finalize),
        b"abort" => {
            let message = fields.find("message").or(fields.find("error_msg")).unwrap_or_default();
            (Verb::Abort, Request::Abort { code: fields.number("exitcode").ok(), message })
        }
        _ => return refuse(Verb::Unknown, shown(&command)),
    };
    Ok(Incoming { request: Ok(request), form: Form::V1(verb) })
}

/// `WORLD:tag`, `NODE:tag` or `0,2,5:tag`.
fn parse_group(text: &[u8]) -> Option<(Group, u32)> {
    let text = std::str::from_utf8(text).ok()?;
    let (members, tag) = text.split_once(':').unwrap_or((text, "0"));
    let group = match members {
        "WORLD" => Group::World,
        "NODE" => Group::Node,
        list => Group::Ranks(list.split(',').map(|rank| rank.parse().ok()).collect::<Option<_>>()?),
    };
    Some((group, tag.parse().ok()?))
}

/// Collects the blocks of a spawn, one for each command.
#[derive(Default)]
pub struct SpawnReader {
    block: Option<Fields>,
    request: SpawnRequest,
    size: usize,
}

impl SpawnReader {
    pub fn in_block(&self) -> bool {
        self.block.is_some()
    }

    pub fn has_begun(&self) -> bool {
        self.size > 0
    }

    /// The bytes read so far.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Takes one line, and gives the request after its last.
    pub fn read(&mut self, line: Bytes) -> Result<Option<Incoming>, Malformed> {
        self.size += line.len() + 1;
        match &mut self.block {
            None if line.trim_ascii_end() == b"mcmd=spawn" => self.block = Some(Fields::default()),
            None => return Err(Malformed(format!("`{}` is no PMI command", shown(&line)))),
            Some(_) if line == "endcmd" => return self.end_block(),
            Some(Fields(block)) => {
                let field = split_pair(&line).filter(|(key, _)| is_spawn_key(key));
                match (field, block.last_mut()) {
                    (Some(field), _) => block.push(field),
                    // The rest of a value that holds a newline, as the `env` key does.
                    (None, Some((_, value))) => {
                        let mut whole = Vec::from(std::mem::take(value));
                        whole.push(b'\n');
                        whole.extend_from_slice(&line);
                        *value = whole.into();
                    }
                    (None, None) => {
                        return Err(Malformed(format!("`{}` is no part of a spawn", shown(&line))));
                    }
                }
            }
        }
        Ok(None)
    }

    fn end_block(&mut self) -> Result<Option<Incoming>, Malformed> {
        let block = self.block.take().unwrap_or_default();
        // MPICH 4.0 repeats the preputs in every block; later releases send them once.
        if self.request.preput.is_empty() {
            self.request.preput = block.pairs(["preput_key_", "preput_val_"], "preput_num")?;
        }
        self.request.commands.push(Command {
            program: block.text("execname")?,
            arguments: block.list("arg", "argcnt")?,
            processes: block.number("nprocs")?,
            info: block.pairs(["info_key_", "info_val_"], "info_num")?,
            environment: Vec::new(),
        });
        if block.number::<u32>("spawnssofar")? < block.number("totspawns")? {
            return Ok(None);
        }
        let request = Request::Spawn(Box::new(std::mem::take(self).request));
        Ok(Some(Incoming { request: Ok(request), form: Form::V1(Verb::Spawn) }))
    }
}

fn is_spawn_key(key: &[u8]) -> bool {
    let digits = key.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    match &key[..key.len() - digits] {
        b"arg" | b"preput_key_" | b"preput_val_" | b"info_key_" | b"info_val_" => digits > 0,
        b"nprocs" | b"execname" | b"totspawns" | b"spawnssofar" | b"argcnt" | b"preput_num"
        | b"info_num" => digits == 0,
        _ => false,
    }
}

/// Every answer has an `rc`, and every word an `=`: MPICH 4.0 needs both.
pub fn encode(verb: &Verb, reply: &Reply, out: &mut Vec<u8>) {
    let name = match verb {
        Verb::Init { .. } => "response_to_init",
        Verb::Maxes => "maxes",
        Verb::Appnum => "appnum",
        Verb::Name => "my_kvsname",
        Verb::Universe => "universe_size",
        Verb::Put => "put_result",
        Verb::Get => "get_result",
        Verb::Barrier { .. } => "barrier_out",
        Verb::Publish => "publish_result",
        Verb::Unpublish => "unpublish_result",
        Verb::Lookup => "lookup_result",
        Verb::Spawn => "spawn_result",
        Verb::Finalize => "finalize_ack",
        Verb::Unknown => "error",
        Verb::Abort => return,
        Verb::InitAck => return encode_initack(reply, out),
    };
    let text = match reply {
        Reply::Value(value) => Some((" value=", value)),
        Reply::Names(names) => names.first().map(|name| (" port=", name.value.bytes())),
        _ => None,
    };
    let failure = match (reply, text) {
        (Reply::Failed(failure), _) => Some(failure.to_string().replace(' ', "_")),
        (_, Some((_, value))) if value.contains(&b'\n') => Some("value_has_a_newline".into()),
        _ => None,
    };
    for piece in ["cmd=", name, if failure.is_some() { " rc=1" } else { " rc=0" }] {
        out.extend_from_slice(piece.as_bytes());
    }
    let _ = match (verb, reply) {
        (Verb::Init { version, subversion }, _) => {
            write!(out, " pmi_version={version} pmi_subversion={subversion}")
        }
        (Verb::Barrier { tag }, _) => write!(out, " tag={tag}"),
        (Verb::Maxes, _) => {
            let (name, key, value) = limits::PMI_MAXES;
            write!(out, " kvsname_max={name} keylen_max={key} vallen_max={value}")
        }
        (Verb::Appnum, Reply::Identity { appnum, .. }) => write!(out, " appnum={appnum}"),
        (Verb::Universe, Reply::Identity { universe, .. }) => write!(out, " size={universe}"),
        (Verb::Name, Reply::Identity { proc, .. }) => {
            write!(out, " kvsname={}", proc.world.namespace())
        }
        (_, Reply::Spawned { started, .. }) => {
            fields::error_codes(started).map_or(Ok(()), |codes| write!(out, " errcodes={codes}"))
        }
        _ => Ok(()),
    };
    let last = failure.as_ref().map(|word| (" msg=", word.as_bytes()));
    if let Some((key, value)) = last.or(text.map(|(key, value)| (key, &value[..]))) {
        out.extend_from_slice(key.as_bytes());
        out.extend_from_slice(value);
    }
    out.push(b'\n');
}

/// Clients take the first word after `cmd=set` for the value that they expect next.
fn encode_initack(reply: &Reply, out: &mut Vec<u8>) {
    let _ = match reply {
        Reply::Identity { proc, size, .. } => {
            let rank = proc.rank;
            write!(out, "cmd=initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0\n")
        }
        _ => writeln!(out, "cmd=initack rc=1"),
    };
}

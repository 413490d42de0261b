//! PMI-2: `cmd=name;key=value;`, with `;;` for a semicolon in a value.

use super::fields::{self, Fields};
use super::{Form, Incoming};
use crate::model::{Command, Failure, Group, Lifetime, Reply, Request, Segment, SpawnRequest};
use crate::model::{Value, shown, split_pair};
use crate::wire::Malformed;
use bytes::Bytes;

/// The characters of a message's length.
pub const HEADER: usize = 6;

/// The longest body that six digits can announce.
const LONGEST: usize = 999_999;

fn parse(body: &Bytes) -> Result<Fields, Malformed> {
    let mut fields = Fields(Vec::with_capacity(6));
    let (mut start, mut at, mut escaped) = (0, 0, false);
    while let Some(offset) = body[at..].iter().position(|&byte| byte == b';') {
        at += offset + 1;
        if body.get(at) == Some(&b';') {
            (at, escaped) = (at + 1, true);
            continue;
        }
        let pair = body.slice(start..at - 1);
        let pair = if escaped { unescape(&pair) } else { pair };
        let bad = || Malformed(format!("`{}` is not key=value", shown(&pair)));
        fields.0.push(split_pair(&pair).ok_or_else(bad)?);
        (start, escaped) = (at, false);
    }
    if start < body.len() {
        return Err(Malformed(format!("`{}` lacks its final `;`", shown(&body[start..]))));
    }
    Ok(fields)
}

fn unescape(text: &[u8]) -> Bytes {
    let mut second = true;
    let kept = text.iter().copied().filter(|&byte| {
        second ^= byte == b';';
        byte != b';' || second
    });
    kept.collect()
}

pub fn decode(body: &Bytes) -> Result<Incoming, Malformed> {
    let fields = match parse(body) {
        // MPICH does not escape its last words.
        Err(_) if body.starts_with(b"cmd=abort;") => {
            Fields(vec![("cmd".into(), "abort".into()), ("msg".into(), body.slice(10..))])
        }
        parsed => parsed?,
    };
    let command = fields.text("cmd")?;
    let form = Form::V2 { command: command.clone(), thread: fields.find("thrid") };
    let request = match &command[..] {
        b"fullinit" | b"job-getid" => Request::Identify,
        b"finalize" => Request::Finalize,
        b"abort" => Request::Abort {
            code: fields.number("exitcode").ok().filter(|&code| code != -1),
            message: fields.find("msg").or(fields.find("message")).unwrap_or_default(),
        },
        b"kvs-put" => Request::Put { key: fields.text("key")?, value: fields.text("value")? },
        b"kvs-fence" => Request::Barrier { group: Group::World, tag: 0 },
        b"kvs-get" => Request::Get {
            world: fields.find("jobid").unwrap_or_default(),
            key: fields.text("key")?,
        },
        b"info-getjobattr" => Request::JobAttribute(fields.text("key")?),
        b"info-putnodeattr" => {
            Request::PutNodeAttribute { key: fields.text("key")?, value: fields.text("value")? }
        }
        b"info-getnodeattr" => Request::GetNodeAttribute {
            key: fields.text("key")?,
            wait: fields.find("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"TRUE")),
        },
        b"name-publish" => Request::Publish {
            names: vec![(fields.text("name")?, Value::Text(fields.text("port")?))],
            lifetime: Lifetime::Step,
        },
        b"name-unpublish" => Request::Unpublish(vec![fields.text("name")?]),
        b"name-lookup" => {
            Request::Lookup { keys: vec![fields.text("name")?], wait_for: 0, timeout: None }
        }
        b"job-connect" | b"job-disconnect" => {
            Request::Attach { world: fields.text("jobid")?, connect: command == "job-connect" }
        }
        b"ring" => Request::Ring(Segment {
            count: fields.number::<u16>("ring-count")?.into(),
            left: fields.text("ring-left")?,
            right: fields.text("ring-right")?,
        }),
        b"spawn" => Request::Spawn(Box::new(spawn(&fields)?)),
        _ => return Ok(Incoming { request: Err(shown(&command)), form }),
    };
    Ok(Incoming { request: Ok(request), form })
}

/// Keys repeat for each command, which begins at its `subcmd`.
fn spawn(fields: &Fields) -> Result<SpawnRequest, Malformed> {
    let blocks = fields.0.chunk_by(|_, (key, _)| key != "subcmd").skip(1);
    let commands = blocks.map(|block| {
        let block = Fields(block.to_vec());
        Ok(Command {
            program: block.text("subcmd")?,
            arguments: block.list("argv", "argc")?,
            processes: block.number("maxprocs")?,
            info: block.pairs(["infokey", "infoval"], "infokeycount")?,
            environment: Vec::new(),
        })
    });
    let commands: Vec<_> = commands.collect::<Result<_, _>>()?;
    let (stated, found) = (fields.number::<usize>("ncmds")?, commands.len());
    if stated != found {
        return Err(Malformed(format!("ncmds={stated}, but there are {found} commands")));
    }
    let preput = fields.pairs(["ppkey", "ppval"], "preputcount")?;
    Ok(SpawnRequest { commands, preput, ..SpawnRequest::default() })
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn put(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(key.as_bytes());
        self.0.push(b'=');
        for piece in value.as_ref().split_inclusive(|&byte| byte == b';') {
            self.0.extend_from_slice(piece);
            self.0.extend(piece.last().filter(|&&byte| byte == b';'));
        }
        self.0.push(b';');
        self
    }
}

pub fn encode(command: &[u8], thread: Option<&Bytes>, reply: &Reply, out: &mut Vec<u8>) {
    if command == b"abort" {
        return;
    }
    let start = out.len();
    out.extend_from_slice(&[b' '; HEADER]);
    let mut writer = Writer(out);
    // Slurm's client never reads a spawn's `rc`, but does reject a reply of another name.
    let failed_spawn = command == b"spawn" && matches!(reply, Reply::Failed(_));
    let suffix = if failed_spawn { "-failure" } else { "-response" };
    writer.put("cmd", [&command[..command.len().min(64)], suffix.as_bytes()].concat());
    if let Some(thread) = thread {
        writer.put("thrid", &thread[..thread.len().min(64)]);
    }
    write_reply(command, reply, &mut writer);
    let length = out.len() - start - HEADER;
    if length > LONGEST {
        out.truncate(start);
        return encode(command, thread, &Reply::Failed(Failure::Malformed), out);
    }
    let digits = length.to_string();
    out[start..start + digits.len()].copy_from_slice(digits.as_bytes());
}

fn write_reply(command: &[u8], reply: &Reply, writer: &mut Writer) {
    let reads = matches!(command, b"kvs-get" | b"info-getjobattr" | b"info-getnodeattr");
    match reply {
        Reply::Failed(Failure::NotFound) if reads => writer.put("rc", "0").put("found", "FALSE"),
        Reply::Failed(failure) => writer.put("rc", "1").put("errmsg", failure.to_string()),
        _ => writer.put("rc", "0"),
    };
    match reply {
        Reply::Identity { proc, .. } if command == b"job-getid" => {
            writer.put("jobid", proc.world.namespace());
        }
        Reply::Identity { proc, size, appnum, parent, .. } => {
            writer.put("pmi-version", "2").put("pmi-subversion", "0");
            writer.put("rank", proc.rank.to_string()).put("size", size.to_string());
            writer.put("appnum", appnum.to_string());
            writer.put("debugged", "FALSE").put("pmiverbose", "FALSE");
            if let Some(parent) = parent {
                writer.put("spawner-jobid", parent.namespace());
            }
        }
        Reply::Value(value) => {
            writer.put("found", "TRUE").put("value", value);
        }
        // Slurm's client reads `value`, MPICH's `port`.
        Reply::Names(names) => {
            for value in names.iter().take(1).map(|name| name.value.bytes()) {
                writer.put("found", "TRUE").put("value", value).put("port", value);
            }
        }
        Reply::Ring(Segment { count, left, right }) => {
            writer.put("ring-count", count.to_string());
            writer.put("ring-left", left).put("ring-right", right);
        }
        Reply::Spawned { world, started } => {
            writer.put("jobid", world.namespace());
            if let Some(codes) = fields::error_codes(started) {
                writer.put("errcodes", codes);
            }
        }
        Reply::Done if command == b"job-connect" => {
            writer.put("kvscopy", "FALSE");
        }
        _ => {}
    }
}

//! PMI-1 and PMI-2 on the wire.

use crate::seeded;
use bytes::{Bytes, BytesMut};
use proptest::prelude::*;
use slurm_brood::model::*;
use slurm_brood::wire::Malformed;
use slurm_brood::wire::pmi::{Decoder, Incoming};

/// Feeds a stream in pieces of `piece` bytes.
fn decode(stream: &[u8], piece: usize) -> Result<Vec<Incoming>, Malformed> {
    let (mut decoder, mut input, mut all) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in stream.chunks(piece) {
        input.extend_from_slice(piece);
        while let Some(incoming) = decoder.next(&mut input)? {
            all.push(incoming);
        }
    }
    if decoder.unfinished(&input) { Err(Malformed("unfinished".into())) } else { Ok(all) }
}

fn request(stream: &[u8], piece: usize) -> Request {
    let mut all = decode(stream, piece).unwrap();
    assert_eq!(all.len(), 1);
    all.remove(0).request.unwrap()
}

fn answer(stream: &[u8], reply: &Reply) -> String {
    let mut out = Vec::new();
    decode(stream, 4096).unwrap()[0].form.encode(reply, &mut out);
    String::from_utf8(out).unwrap()
}

fn v2(fields: &[(String, String)]) -> Vec<u8> {
    let body: String =
        fields.iter().map(|(key, value)| format!("{key}={};", value.replace(';', ";;"))).collect();
    format!("{:<6}{body}", body.len()).into()
}

fn sized(body: &str) -> Vec<u8> {
    format!("{:>6}{body}", body.len()).into()
}

fn spawned(commands: &[Vec<String>], preput: &str) -> Request {
    let command = |arguments: &Vec<String>| Command {
        program: "a b".into(),
        arguments: arguments.iter().cloned().map(Bytes::from).collect(),
        processes: 2,
        info: vec![("env".into(), "A=1\nB=2".into())],
        environment: Vec::new(),
    };
    let preput = vec![("key".into(), preput.to_owned().into())];
    Request::Spawn(Box::new(SpawnRequest {
        commands: commands.iter().map(command).collect(),
        preput,
        ..Default::default()
    }))
}

fn argument_lists() -> impl Strategy<Value = Vec<Vec<String>>> {
    prop::collection::vec(
        prop::collection::vec("[ ;=\\\\%'\"a-cé]{0,8}(\n[x=]{0,3})?", 0..13),
        1..4,
    )
}

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn a_pmi1_spawn_arrives_byte_for_byte_however_it_is_cut(commands in argument_lists(), preput in "[ -~]{0,20}", piece in 1_usize..64) {
        let mut stream = String::new();
        for (index, arguments) in commands.iter().enumerate() {
            stream += &format!("mcmd=spawn\nnprocs=2\nexecname=a b\ntotspawns={}\nspawnssofar={}\n", commands.len(), index + 1);
            stream.extend((1..).zip(arguments).map(|(number, argument)| format!("arg{number}={argument}\n")));
            stream += &format!("argcnt={}\npreput_num=1\npreput_key_0=key\npreput_val_0={preput}\n", arguments.len());
            stream += "info_num=1\ninfo_key_0=env\ninfo_val_0=A=1\nB=2\nendcmd\n";
        }
        prop_assert!(request(stream.as_bytes(), piece) == spawned(&commands, &preput));
    }

    #[test]
    fn a_pmi2_spawn_arrives_byte_for_byte_however_it_is_cut(commands in argument_lists(), preput in "[ -~]{0,20}", piece in 1_usize..64) {
        let field = |key: &str, value: &str| (key.to_owned(), value.to_owned());
        let mut fields = vec![field("cmd", "spawn"), field("ncmds", &commands.len().to_string()), field("preputcount", "1")];
        fields.extend([field("ppkey0", "key"), field("ppval0", &preput)]);
        for arguments in &commands {
            fields.extend([field("subcmd", "a b"), field("maxprocs", "2"), field("argc", &arguments.len().to_string())]);
            fields.extend((0..).zip(arguments).map(|(number, argument)| field(&format!("argv{number}"), argument)));
            fields.extend([field("infokey0", "env"), field("infoval0", "A=1\nB=2")]);
        }
        prop_assert!(request(&v2(&fields), piece) == spawned(&commands, &preput));
    }

    #[test]
    fn a_value_is_put_and_got_unchanged_in_both_dialects(value in "[ -~]{0,40}", piece in 1_usize..64) {
        let put = Request::Put { key: "k".into(), value: value.clone().into() };
        let reply = Reply::Value(value.clone().into());
        prop_assert_eq!(&request(format!("cmd=put kvsname=w key=k value={value}\n").as_bytes(), piece), &put);
        prop_assert_eq!(answer(b"cmd=get kvsname=w key=k\n", &reply), format!("cmd=get_result rc=0 value={value}\n"));

        let fields = |pairs: &[(&str, &str)]| v2(&pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect::<Vec<_>>());
        prop_assert_eq!(&request(&fields(&[("cmd", "kvs-put"), ("key", "k"), ("value", &value)]), piece), &put);
        let wanted = [("cmd", "kvs-get-response"), ("thrid", "0x1f"), ("rc", "0"), ("found", "TRUE"), ("value", &value)];
        prop_assert_eq!(answer(&sized("cmd=kvs-get;thrid=0x1f;key=k;"), &reply).into_bytes(), fields(&wanted));
    }

    #[test]
    fn a_damaged_stream_decodes_the_same_however_it_is_cut(at in 0_usize..110, byte: u8, piece in 1_usize..32) {
        let mut stream = b"cmd=init pmi_version=2 pmi_subversion=0\n".to_vec();
        stream.extend([sized("cmd=fullinit;pmirank=0;"), sized("cmd=kvs-put;key=a;value=b;;c;"), b"cmd=barrier_in\n".to_vec()].concat());
        stream[at] = byte;
        prop_assert_eq!(decode(&stream, piece).ok(), decode(&stream, 4096).ok());
    }
}

#[test]
fn replies_take_the_forms_that_each_client_needs() {
    let missing = Reply::Failed(Failure::NotFound);
    assert_eq!(
        answer(b"cmd=lookup_name service=s\n", &missing),
        "cmd=lookup_result rc=1 msg=not_found\n"
    );
    assert!(answer(&sized("cmd=kvs-get;key=k;"), &missing).ends_with("rc=0;found=FALSE;"));
    let spawn = sized("cmd=spawn;ncmds=1;subcmd=x;maxprocs=3;");
    assert!(
        answer(&spawn, &Reply::Failed(Failure::NotSpawned)).contains("cmd=spawn-failure;rc=1;")
    );
    let shrunk = Reply::Spawned { world: WorldId::of_step(1, 1), started: vec![(2, 3)] };
    assert!(answer(&spawn, &shrunk).ends_with("errcodes=0,0,1;"));
    assert_eq!(
        answer(b"cmd=barrier_in group=0,2:77\n", &Reply::Done),
        "cmd=barrier_out rc=0 tag=77\n"
    );
    assert_eq!(answer(b"cmd=abort exitcode=3\n", &Reply::Done), "");
}

#[test]
fn an_abort_keeps_its_code_whatever_its_text() {
    let abort = request(b"cmd=abort exitcode=7 message=two words\nand a line\n", 5);
    assert_eq!(abort, Request::Abort { code: Some(7), message: "two words".into() });
    assert!(matches!(
        request(&sized("cmd=abort;message=a;b;"), 5),
        Request::Abort { code: None, .. }
    ));
}

#[test]
fn what_cannot_be_a_message_is_refused_with_its_cause() {
    let refusal = |stream: &[u8]| decode(stream, 1 << 16).unwrap_err().0;
    assert!(refusal(b"GET / HTTP").contains("not the start of a PMI message"));
    assert!(refusal(b"12x4  ").contains("not a PMI-2 length"));
    assert!(refusal(b"cmd=put kvsname=w key=k\n").contains("lacks its `value`"));
    assert!(
        refusal(&sized("cmd=spawn;ncmds=1;subcmd=x;maxprocs=1;argc=4000000000;"))
            .contains("argc=4000000000")
    );
    assert!(
        refusal(&[&b"cmd=put "[..], &vec![b'x'; limits::PMI_MESSAGE]].concat())
            .contains("over the limit")
    );
}

//! `brood_spawn_req_*`: building, reading and carrying a request.

use super::arguments::*;
use super::messages::{self, Socket};
use super::result::*;
use crate::os::c;
use crate::wire::spawn::{Command, Request};
use libc::uid_t;
use std::ffi::{CString, c_char, c_int, c_void};

/// A request to start one MPI world of one or more commands.
pub struct brood_spawn_req(pub(super) Request);

/// Makes a request with no command and the sequence number 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_new(req: *mut *mut brood_spawn_req) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(req, "req")?.write(new_handle(brood_spawn_req(Request::default())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_free(req: *mut brood_spawn_req) {
    // SAFETY: the header's rules.
    unsafe { free_handle(req) }
}

/// Sets the number that the response will carry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_set_seq(
    req: *mut brood_spawn_req,
    seq: u64,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        given(req.as_mut(), "req")?.0.sequence = seq;
        Ok(())
    })
}

/// Appends a command for the next `processes` ranks. `argv` starts with the program and ends with
/// NULL. Commands are numbered from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_add_command(
    req: *mut brood_spawn_req,
    argv: *const *const c_char,
    processes: c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let req = given(req.as_mut(), "req")?;
        let program = text(*given(argv.as_ref(), "argv")?, "argv[0]")?.to_owned();
        if program.is_empty() || processes < 1 {
            return Err(invalid("a command needs a program name and 1 or more processes"));
        }
        let arguments = c::texts(argv.add(1)).map(CString::from).collect();
        req.0.commands.push(Command { program, arguments, processes, info: Vec::new() });
        Ok(())
    })
}

/// Appends one of MPI's info keys to a command: host, hosts, hostfile, wdir, path, env or soft.
/// Other keys are carried, and ignored. Of a key that is added twice, the last counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_add_info(
    req: *mut brood_spawn_req,
    command: usize,
    key: *const c_char,
    value: *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let pair = (text(key, "key")?.to_owned(), text(value, "value")?.to_owned());
        let found = given(req.as_mut(), "req")?.0.commands.get_mut(command);
        found.ok_or_else(|| not_found("command", command))?.info.push(pair);
        Ok(())
    })
}

/// Appends a key that the children can get through PMI before their first fence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_add_preput(
    req: *mut brood_spawn_req,
    key: *const c_char,
    value: *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let pair = (text(key, "key")?.to_owned(), text(value, "value")?.to_owned());
        given(req.as_mut(), "req")?.0.preput.push(pair);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_get_seq(
    req: *const brood_spawn_req,
    seq: *mut u64,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(seq, "seq")?.write(given(req.as_ref(), "req")?.0.sequence);
        Ok(())
    })
}

/// Reads a command's size. This call and the next three give BROOD_ERR_NOT_FOUND past the end of
/// their list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_get_command(
    req: *const brood_spawn_req,
    command: usize,
    processes: *mut c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (req, processes) = (given(req.as_ref(), "req")?, output(processes, "processes")?);
        processes.write(nth(&req.0.commands, command, "command")?.processes);
        Ok(())
    })
}

/// Reads a command's argv[index]. Index 0 is the program.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_get_arg(
    req: *const brood_spawn_req,
    command: usize,
    index: usize,
    arg: *mut *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (req, arg) = (given(req.as_ref(), "req")?, output(arg, "arg")?);
        let Command { program, arguments, .. } = nth(&req.0.commands, command, "command")?;
        let word = std::iter::once(program).chain(arguments).nth(index);
        arg.write(word.ok_or_else(|| not_found("argument", index))?.as_ptr());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_get_info(
    req: *const brood_spawn_req,
    command: usize,
    index: usize,
    key: *mut *const c_char,
    value: *mut *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let command = nth(&given(req.as_ref(), "req")?.0.commands, command, "command")?;
        lend_pair(nth(&command.info, index, "info key"), key, value)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_get_preput(
    req: *const brood_spawn_req,
    index: usize,
    key: *mut *const c_char,
    value: *mut *const c_char,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        lend_pair(nth(&given(req.as_ref(), "req")?.0.preput, index, "preput key"), key, value)
    })
}

/// # Safety
/// The outputs must be NULL or writable.
unsafe fn lend_pair(
    pair: Outcome<&(CString, CString)>,
    key: *mut *const c_char,
    value: *mut *const c_char,
) -> Outcome {
    let (key, value, pair) = (output(key, "key")?, output(value, "value")?, pair?);
    // SAFETY: the caller's promise.
    unsafe {
        key.write(pair.0.as_ptr());
        value.write(pair.1.as_ptr());
    }
    Ok(())
}

/// Packs a request into at most 16 MiB, which every later release can unpack on any host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_pack(
    req: *const brood_spawn_req,
    data: *mut *mut c_void,
    size: *mut usize,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe { messages::pack(&given(req.as_ref(), "req")?.0, data, size) })
}

/// Makes a request from exactly the bytes of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_unpack(
    data: *const c_void,
    size: usize,
    req: *mut *mut brood_spawn_req,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        output(req, "req")?.write(new_handle(brood_spawn_req(messages::unpack(data, size)?)));
        Ok(())
    })
}

/// Sends a request on a Unix stream socket, blocking or not. Raises no SIGPIPE. After a failure,
/// part of the message may have been sent: close the socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_send(
    req: *const brood_spawn_req,
    fd: c_int,
    timeout_ms: c_int,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe { Socket::new(fd, timeout_ms)?.send(&given(req.as_ref(), "req")?.0) })
}

/// Receives one request. Gives BROOD_ERR_PERMISSION, and reads nothing, unless the kernel says that
/// the user `sender` made the other end of the socket. After any other failure, part of a message
/// may have been read: close the socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_spawn_req_recv(
    fd: c_int,
    sender: uid_t,
    timeout_ms: c_int,
    req: *mut *mut brood_spawn_req,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (req, socket) = (output(req, "req")?, Socket::new(fd, timeout_ms)?);
        req.write(new_handle(brood_spawn_req(socket.receive(sender)?)));
        Ok(())
    })
}

//! `brood_dmdx_*`: the direct-modex tracker over the caller's transport, resolver and clock.
//!
//! The lock is never held while C runs, and each call holds a reference to the tracker, so a
//! callback may call anything, even `brood_dmdx_free`.

use super::arguments::*;
use super::lock;
use super::result::*;
use crate::engine::dmdx::{Answer, Processed, Tracker};
use crate::model::{Failure, Time};
use crate::os;
use crate::wire::modex::{self, Target};
use bytes::Bytes;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a get waits, unless the tracker or the get says otherwise.
pub const BROOD_DMDX_TIMEOUT_MS: u32 = 10000;

/// Fetches a rank's data from the node that has it: direct modex. Thread-safe.
pub struct brood_dmdx {
    ops: Ops,
    context: *mut c_void,
    /// Absent once it is being freed.
    tracker: Mutex<Option<Tracker<u32, Waiter>>>,
}

// SAFETY: the context and the waiters' arguments are only handed back to C, whose callbacks the
// header says may run on any thread that calls in.
unsafe impl Send for brood_dmdx {}
// SAFETY: as above.
unsafe impl Sync for brood_dmdx {}

/// What a tracker needs of you. Each gets the `context` of brood_dmdx_new. Nodes are numbered as
/// you like.
#[repr(C)]
pub struct brood_dmdx_ops {
    /// Carries one whole message to brood_dmdx_process on `node`. Returns 0, or else it failed.
    pub send: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            node: u32,
            message: *const c_void,
            size: usize,
        ) -> c_int,
    >,
    /// Finds a rank's node. Any result but BROOD_OK, such as BROOD_ERR_NAMESPACE or BROOD_ERR_RANK,
    /// becomes the status of the get.
    pub resolve: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            nspace: *const c_char,
            rank: u32,
            node: *mut u32,
        ) -> brood_result,
    >,
    /// `node` wants a local rank's data. Call brood_dmdx_reply with `node` and `seq`, now or later.
    pub serve: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            node: u32,
            seq: u64,
            nspace: *const c_char,
            rank: u32,
        ),
    >,
    /// Milliseconds on a clock that never goes back. May be NULL, for CLOCK_MONOTONIC.
    pub now_ms: Option<unsafe extern "C" fn(context: *mut c_void) -> u64>,
}

/// The end of a get. Unless `status` is BROOD_OK, `data` is NULL and `size` is 0.
pub type brood_dmdx_callback = Option<
    unsafe extern "C" fn(arg: *mut c_void, status: brood_result, data: *const c_void, size: usize),
>;

/// [`brood_dmdx_ops`], once checked.
struct Ops {
    send: unsafe extern "C" fn(*mut c_void, u32, *const c_void, usize) -> c_int,
    resolve: unsafe extern "C" fn(*mut c_void, *const c_char, u32, *mut u32) -> brood_result,
    serve: unsafe extern "C" fn(*mut c_void, u32, u64, *const c_char, u32),
    now_ms: Option<unsafe extern "C" fn(*mut c_void) -> u64>,
}

struct Waiter {
    callback: unsafe extern "C" fn(*mut c_void, brood_result, *const c_void, usize),
    arg: *mut c_void,
}

/// The failures that a reply can carry.
const FAILURES: [(Failure, brood_result); 7] = [
    (Failure::NotFound, BROOD_ERR_NOT_FOUND),
    (Failure::UnknownWorld, BROOD_ERR_NAMESPACE),
    (Failure::BadRank, BROOD_ERR_RANK),
    (Failure::Timeout, BROOD_ERR_TIMEOUT),
    (Failure::Unreachable, BROOD_ERR_UNREACHABLE),
    (Failure::Malformed, BROOD_ERR_MALFORMED),
    (Failure::Shutdown, BROOD_ERR_SHUTDOWN),
];

impl Waiter {
    fn tell(self, outcome: Result<&[u8], brood_result>) {
        let (status, data, size) = match outcome {
            Ok(data) => (BROOD_OK, data.as_ptr().cast(), data.len()),
            Err(status) => (status, std::ptr::null(), 0),
        };
        // SAFETY: the caller of the get gave this function for this argument.
        unsafe { (self.callback)(self.arg, status, data, size) }
    }
}

fn deliver(Answer { waiters, outcome }: Answer<Waiter>) {
    let code = |failure: &Failure| {
        FAILURES.iter().find(|row| row.0 == *failure).map_or(BROOD_ERR_MALFORMED, |row| row.1)
    };
    waiters.into_iter().for_each(|waiter| waiter.tell(outcome.as_deref().map_err(code)));
}

fn timeout(milliseconds: u32) -> Option<Duration> {
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into()))
}

/// # Safety
/// `dmdx` must be NULL or a tracker that has not been freed.
unsafe fn hold(dmdx: *const brood_dmdx) -> Outcome<Arc<brood_dmdx>> {
    output(dmdx.cast_mut(), "dmdx")?;
    // SAFETY: the caller's promise; a tracker comes from `Arc::into_raw`.
    let dmdx = unsafe {
        Arc::increment_strong_count(dmdx);
        Arc::from_raw(dmdx)
    };
    dmdx.with(|_| ()).map(|()| dmdx)
}

impl brood_dmdx {
    fn with<T>(&self, work: impl FnOnce(&mut Tracker<u32, Waiter>) -> T) -> Outcome<T> {
        let freed = || Error(BROOD_ERR_SHUTDOWN, "the tracker is being freed".into());
        lock(&self.tracker).as_mut().map(work).ok_or_else(freed)
    }

    fn now(&self) -> Time {
        let monotonic = || {
            // Through libc, because rustix's own way into the vDSO crashes under valgrind.
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the call writes only to `time`.
            unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
            time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
        };
        // SAFETY: the caller gave this function for this context.
        let theirs = self.ops.now_ms.map(|now| unsafe { now(self.context) });
        Time::from_millis(theirs.unwrap_or_else(monotonic))
    }

    fn send(&self, node: u32, message: &[u8]) -> Outcome {
        // SAFETY: the caller gave this function for this context.
        match unsafe { (self.ops.send)(self.context, node, message.as_ptr().cast(), message.len()) }
        {
            0 => Ok(()),
            _ => Err(Error(BROOD_ERR_UNREACHABLE, format!("cannot send to node {node}"))),
        }
    }

    fn serve(&self, node: u32, sequence: u64, target: Result<Target, Failure>) -> Outcome {
        let target = target.ok().and_then(|t| Some((CString::new(t.namespace).ok()?, t.rank)));
        let Some((namespace, rank)) = target else {
            self.send(node, &modex::reply(sequence, Err(Failure::Malformed)))?;
            return Err(Error(
                BROOD_ERR_MALFORMED,
                format!("node {node} sent a malformed request"),
            ));
        };
        // SAFETY: the caller gave this function for this context.
        unsafe { (self.ops.serve)(self.context, node, sequence, namespace.as_ptr(), rank) };
        Ok(())
    }
}

/// Makes a tracker. `default_ms` is how long a get waits, or 0 for BROOD_DMDX_TIMEOUT_MS. `context`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_new(
    ops: *const brood_dmdx_ops,
    context: *mut c_void,
    default_ms: u32,
    dmdx: *mut *mut brood_dmdx,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (ops, dmdx) = (given(ops.as_ref(), "ops")?, output(dmdx, "dmdx")?);
        let ops = Ops {
            send: given(ops.send, "ops->send")?,
            resolve: given(ops.resolve, "ops->resolve")?,
            serve: given(ops.serve, "ops->serve")?,
            now_ms: ops.now_ms,
        };
        let usual = Duration::from_millis(BROOD_DMDX_TIMEOUT_MS.into());
        let tracker = Mutex::new(Some(Tracker::new(timeout(default_ms).unwrap_or(usual))));
        dmdx.write(Arc::into_raw(Arc::new(brood_dmdx { ops, context, tracker })).cast_mut());
        Ok(())
    })
}

/// Ends every pending get with BROOD_ERR_SHUTDOWN. Calls that those callbacks make on this tracker
/// give the same code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_free(dmdx: *mut brood_dmdx) {
    os::guard((), || {
        // SAFETY: the header's rules.
        let tracker = unsafe { dmdx.as_ref() }.and_then(|dmdx| lock(&dmdx.tracker).take());
        if let Some(mut tracker) = tracker {
            // SAFETY: this is the reference that `brood_dmdx_new` gave, and only one call gets here.
            let _last = unsafe { Arc::from_raw(dmdx) };
            deliver(tracker.shut_down());
        }
    });
}

/// Asks for a rank's data, waiting `limit_ms`, or the tracker's default for 0. If the result is
/// BROOD_OK, `callback` runs exactly once, perhaps before this returns; otherwise never. A failure
/// of `resolve` or `send` goes to the callback. Gets for one rank share one message, and each keeps
/// its own deadline. `arg` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_get(
    dmdx: *mut brood_dmdx,
    nspace: *const c_char,
    rank: u32,
    limit_ms: u32,
    callback: brood_dmdx_callback,
    arg: *mut c_void,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (dmdx, waiter) = (hold(dmdx)?, Waiter { callback: given(callback, "callback")?, arg });
        let namespace = Bytes::copy_from_slice(text(nspace, "nspace")?.to_bytes());
        let (target, now, mut node) = (Target { rank, namespace }, dmdx.now(), 0);
        let status = (dmdx.ops.resolve)(dmdx.context, nspace, rank, &raw mut node);
        if status != BROOD_OK {
            waiter.tell(Err(status));
            return Ok(());
        }
        let outgoing =
            dmdx.with(|tracker| tracker.get(target, node, waiter, now, timeout(limit_ms)))?;
        if let Some(outgoing) = outgoing
            && dmdx.send(node, &outgoing.message).is_err()
            && let Ok(answer) = dmdx.with(|tracker| tracker.send_failed(outgoing.sequence))
        {
            deliver(answer);
        }
        Ok(())
    })
}

/// Takes one whole message from `node`. A request goes to `serve`, and a reply to the callbacks that
/// wait for it, with BROOD_ERR_MALFORMED if it is damaged. A late or repeated reply is dropped, and
/// is no error. It is for your transport to make sure who sent the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_process(
    dmdx: *mut brood_dmdx,
    node: u32,
    message: *const c_void,
    size: usize,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let (dmdx, message) = (hold(dmdx)?, array(message.cast(), size, "message")?);
        match dmdx.with(|tracker| tracker.process(message))? {
            Processed::Serve { sequence, target } => dmdx.serve(node, sequence, target)?,
            Processed::Answered(answer) => deliver(answer),
            Processed::Dropped => {
                modex::decode(message).map_err(|why| Error(BROOD_ERR_MALFORMED, why.0))?;
            }
        }
        Ok(())
    })
}

/// Answers a call of `serve`: with BROOD_OK and the data, or with BROOD_ERR_NAMESPACE, _RANK,
/// _NOT_FOUND, _TIMEOUT, _UNREACHABLE, _MALFORMED or _SHUTDOWN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_reply(
    dmdx: *mut brood_dmdx,
    node: u32,
    seq: u64,
    status: brood_result,
    data: *const c_void,
    size: usize,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let outcome = match FAILURES.iter().find(|row| row.1 == status) {
            Some(&(failure, _)) => Err(failure),
            None if status == BROOD_OK => Ok(array(data.cast(), size, "data")?),
            None => return Err(invalid(format!("a reply cannot carry the status {status}"))),
        };
        hold(dmdx)?.send(node, &modex::reply(seq, outcome))
    })
}

/// Ends every get whose deadline has come with BROOD_ERR_TIMEOUT. Nothing times out but here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_sweep(dmdx: *mut brood_dmdx) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let dmdx = hold(dmdx)?;
        let now = dmdx.now();
        dmdx.with(|tracker| tracker.expire(now)).map(deliver)
    })
}

/// When to sweep next, on the tracker's clock; UINT64_MAX if no get is pending.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_dmdx_next_deadline(
    dmdx: *const brood_dmdx,
    deadline_ms: *mut u64,
) -> brood_result {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let deadline = hold(dmdx)?.with(|tracker| tracker.next_deadline())?;
        let deadline = deadline.and_then(|time| time.as_millis().try_into().ok());
        output(deadline_ms, "deadline_ms")?.write(deadline.unwrap_or(u64::MAX));
        Ok(())
    })
}

//! Several clients at one port of Open MPI.
//!
//! Each client publishes `PORT:connect` and reads `PORT:accept`, and the server does the reverse.
//! Left to chance, the server would read one client's name while another takes its own, and all
//! three would wait for ever. So once the server has read a client's name, its own is filed under a
//! key that only that client finds.

use crate::engine::names::Names;
use crate::model::{Lifetime, Name, Proc};
use bytes::Bytes;

pub const CLIENT: &[u8] = b":connect";
pub const SERVER: &[u8] = b":accept";

/// No key from a rank holds a NUL.
fn addressed(key: &[u8], client: Proc) -> Bytes {
    [key, b"\0", client.to_string().as_bytes()].concat().into()
}

/// The name that `publisher` has under the port of `key`, but with the other ending.
fn counterpart(names: &Names, key: &[u8], [from, to]: [&[u8]; 2], publisher: Proc) -> Option<Name> {
    let key = [key.strip_suffix(from)?, to].concat();
    let is_own = |(name, lifetime): &&(Name, Lifetime)| {
        name.publisher == publisher && *lifetime == Lifetime::FirstRead
    };
    names.under(&key).iter().find(is_own).map(|(name, _)| name.clone())
}

/// What `reader` gets for a key: the oldest value, unless it is a client that waits for its turn.
pub fn find<'a>(names: &'a Names, key: &[u8], reader: Proc) -> Option<&'a (Name, Lifetime)> {
    let is_queued = counterpart(names, key, [SERVER, CLIENT], reader).is_some();
    let own = key.ends_with(SERVER).then(|| names.under(&addressed(key, reader)).first());
    own.flatten().or(names.under(key).first().filter(|_| !is_queued))
}

/// If `reader` is a server and `read` a client's name, gives the server's as it is and as it
/// must become.
pub fn pair(names: &Names, read: &Name, reader: Proc) -> Option<[Name; 2]> {
    let own = counterpart(names, &read.key, [CLIENT, SERVER], reader)?;
    let for_client = Name { key: addressed(&own.key, read.publisher), ..own.clone() };
    Some([own, for_client])
}

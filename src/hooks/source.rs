//! Reads a Lua file, and for root makes sure that only administrators can have written it.

use crate::os;
use bytes::Bytes;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// One Lua file. It is compiled anew for every call.
const MOST_BYTES: u64 = 1 << 20;

/// Linux's limit on the symbolic links in one path.
const MOST_LINKS: u32 = 40;

/// Who may be able to change a file that is to be run.
#[derive(Clone, Copy, Debug)]
pub enum Trust {
    Anyone,
    /// Root and this user, who is SlurmUser.
    Admins(u32),
}

/// The text of a Lua file as Lua should see it, or `None` if there is no such file.
pub fn read(path: &Path, trust: Trust) -> Result<Option<Bytes>, String> {
    let name = path.display();
    let unreadable = |error: io::Error| {
        let why = format!("cannot read {name}: {}", os::describe(&error));
        match error.kind() {
            ErrorKind::PermissionDenied => format!("{why}. Every user must be able to read it"),
            ErrorKind::FileTooLarge => {
                format!("{name} is larger than 1 MiB: keep its data in another file")
            }
            _ => why,
        }
    };
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => {}
        Ok(_) => return Err(format!("{name} is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(unreadable(error)),
    }
    trust.check(path)?;
    let mut text = os::read_file(path, MOST_BYTES).map_err(unreadable)?;
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err(format!("{name} is in UTF-16: save it as UTF-8"));
    }
    if text.starts_with(b"\xef\xbb\xbf") {
        text.drain(..3);
    }
    if text.starts_with(b"#") {
        // The line end stays, so that line numbers do.
        text.drain(..text.iter().position(|&byte| byte == b'\n').unwrap_or(text.len()));
    }
    Ok(Some(text.into()))
}

impl Trust {
    /// Follows `path` from the root as the kernel would, and checks all that it passes. Each part
    /// is safe from others before the next is looked up in it, so the answer cannot go stale.
    pub fn check(self, path: &Path) -> Result<(), String> {
        let Self::Admins(admin) = self else { return Ok(()) };
        let refusal = |why: String| format!("root refuses to run {}: {why}", path.display());
        let failed = |error: io::Error| refusal(os::describe(&error));
        let parts = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
        let mut ahead = parts(&std::path::absolute(path).map_err(failed)?);
        let (mut here, mut links) = (PathBuf::new(), 0);
        while let Some(part) = ahead.pop() {
            here.push(part);
            let metadata = fs::symlink_metadata(&here).map_err(failed)?;
            if let Some(why) = weakness(&here, &metadata, admin) {
                return Err(refusal(why));
            }
            if metadata.is_symlink() {
                links += 1;
                if links > MOST_LINKS {
                    return Err(failed(io::Error::from_raw_os_error(libc::ELOOP)));
                }
                ahead.extend(parts(&fs::read_link(&here).map_err(failed)?));
                here.pop();
            }
        }
        Ok(())
    }
}

fn weakness(path: &Path, metadata: &Metadata, admin: u32) -> Option<String> {
    let (name, owner) = (path.display(), metadata.uid());
    // In a sticky directory others can add entries, but not replace an administrator's.
    let sticky = metadata.is_dir() && metadata.mode() & libc::S_ISVTX != 0;
    if owner != 0 && owner != admin {
        Some(format!("{name} belongs to uid {owner}. Give it to root or SlurmUser"))
    } else if metadata.mode() & 0o022 != 0 && !sticky && !metadata.is_symlink() {
        Some(format!("{name} is writable by its group or by others. Run `chmod go-w` on it"))
    } else {
        None
    }
}

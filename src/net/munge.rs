//! munge credentials, which prove a uid across hosts. libmunge is loaded on first use.
#![allow(unsafe_code)]

use crate::os::c;
use libloading::Library;
use once_cell::sync::OnceCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

const OPTION_CIPHER: c_int = 0;
const OPTION_SOCKET: c_int = 8;
const OPTION_UID_RESTRICTION: c_int = 9;
const CIPHER_AES128: c_int = 4;

type Context = *mut c_void;

struct Api {
    create: unsafe extern "C" fn() -> Context,
    destroy: unsafe extern "C" fn(Context),
    set: unsafe extern "C" fn(Context, c_int, ...) -> c_int,
    encode: unsafe extern "C" fn(*mut *mut c_char, Context, *const u8, c_int) -> c_int,
    decode: unsafe extern "C" fn(
        *const c_char,
        Context,
        *mut *mut u8,
        *mut c_int,
        *mut u32,
        *mut u32,
    ) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

fn api() -> Result<&'static Api, String> {
    static API: OnceCell<Api> = OnceCell::new();
    // SAFETY: libmunge has no initialiser with effects, and these are the types in munge.h.
    let load = || unsafe {
        let library = Library::new("libmunge.so.2")?;
        Ok(Api {
            create: *library.get("munge_ctx_create")?,
            destroy: *library.get("munge_ctx_destroy")?,
            set: *library.get("munge_ctx_set")?,
            encode: *library.get("munge_encode")?,
            decode: *library.get("munge_decode")?,
            strerror: *library.get("munge_strerror")?,
            _library: library,
        })
    };
    API.get_or_try_init(load).map_err(|_: libloading::Error| {
        "libmunge.so.2 is missing: install munge, or run this on the host of the job's srun".into()
    })
}

/// The munge daemon at a socket, or at the default one.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Munge {
    pub socket: Option<CString>,
}

impl Munge {
    fn call(&self, body: impl FnOnce(&Api, Context) -> c_int) -> Result<(), String> {
        let api = api()?;
        // SAFETY: the context is used only between its creation and its destruction, the socket
        // option takes a string, and strerror gives a static one.
        unsafe {
            let context = (api.create)();
            if context.is_null() {
                return Err("munge: out of memory".into());
            }
            self.socket.as_ref().map(|socket| (api.set)(context, OPTION_SOCKET, socket.as_ptr()));
            let code = body(api, context);
            (api.destroy)(context);
            match code {
                0 => Ok(()),
                _ => Err(format!("munge: {}", c::string((api.strerror)(code)))),
            }
        }
    }

    /// A credential that proves this user to `reader`, and that no one else can open.
    pub fn seal(&self, payload: &[u8], reader: u32) -> Result<Vec<u8>, String> {
        let mut sealed = Vec::new();
        // SAFETY: both options take one integer; the credential is a string of ours to free.
        self.call(|api, context| unsafe {
            let mut credential = null_mut();
            let mut code = (api.set)(context, OPTION_CIPHER, CIPHER_AES128);
            code = code.max((api.set)(context, OPTION_UID_RESTRICTION, reader));
            if code == 0 {
                code = (api.encode)(
                    &raw mut credential,
                    context,
                    payload.as_ptr(),
                    payload.len() as c_int,
                );
            }
            sealed = c::copy_text(credential).into();
            libc::free(credential.cast());
            code
        })?;
        Ok(sealed)
    }

    /// The uid that made a credential, and its payload.
    pub fn open(&self, credential: &[u8]) -> Result<(u32, Vec<u8>), String> {
        let credential = CString::new(credential).or(Err("munge: not a credential"))?;
        let (mut uid, mut gid, mut payload) = (u32::MAX, u32::MAX, Vec::new());
        // SAFETY: every pointer is to a local; the buffer has `length` bytes and is ours to free.
        self.call(|api, context| unsafe {
            let (mut buffer, mut length) = (null_mut(), 0);
            let code = (api.decode)(
                credential.as_ptr(),
                context,
                &raw mut buffer,
                &raw mut length,
                &raw mut uid,
                &raw mut gid,
            );
            payload = c::array(buffer, length).to_vec();
            libc::free(buffer.cast());
            code
        })?;
        Ok((uid, payload))
    }
}

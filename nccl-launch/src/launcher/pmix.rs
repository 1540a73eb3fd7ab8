//! The six calls of libpmix that pass a string from rank 0 to the others.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::mpsc;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nccl::{Error, ErrorKind, Result};

use super::invitation::KEY;
use super::{invalid, unavailable};

const PMIX_GLOBAL: u8 = 3;
const PMIX_STRING: u16 = 3;

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, with room for the other members of its union.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
    rest: [u64; 7],
}

/// The untyped pointers are arrays of `pmix_info_t`, which are always empty here.
struct Api {
    init: unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const c_void, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const c_void, usize) -> c_int,
}

/// Gives every rank the `text` of rank 0, the only one to pass it. All ranks must call this.
pub(super) fn broadcast(library: &Path, text: Option<&str>, limit: Duration) -> Result<String> {
    let api = Api::load(library).map_err(|error| {
        let why =
            std::error::Error::source(&error).map_or(error.to_string(), |why| why.to_string());
        no_way(format!("libpmix cannot be loaded ({why})"))
    })?;
    let text = text.map(CString::new).transpose().map_err(invalid)?;
    // A fence cannot be interrupted, so its thread is abandoned at the deadline.
    let (done, outcome) = mpsc::channel();
    std::thread::Builder::new()
        .name("nccl-pmix".into())
        .spawn(move || done.send(api.broadcast(text)))
        .map_err(|error| unavailable(format!("cannot start a thread for PMIx: {error}")))?;
    outcome.recv_timeout(limit).unwrap_or_else(|_| {
        let message = format!("not every rank reached the launcher's PMIx fence in {limit:?}");
        Err(Error::new(ErrorKind::Timeout, message))
    })
}

fn no_way(why: String) -> Error {
    unavailable(format!(
        "the job spans several nodes and {why}: set MASTER_ADDR to the name of rank 0's host \
         (mpirun -x MASTER_ADDR=NAME), or NCCL_RS_LIBPMIX to the launcher's libpmix"
    ))
}

fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(no_way(format!("{call} failed with status {status}"))),
    }
}

impl Api {
    fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: loading libpmix starts nothing, and the types are those of the PMIx standard.
        // It is never unloaded, so the pointers stay valid. Its plugins need its symbols global.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(c"PMIx_Init")?,
                put: *library.get(c"PMIx_Put")?,
                commit: *library.get(c"PMIx_Commit")?,
                fence: *library.get(c"PMIx_Fence")?,
                get: *library.get(c"PMIx_Get")?,
                finalize: *library.get(c"PMIx_Finalize")?,
            })
        }
    }

    fn broadcast(&self, text: Option<CString>) -> Result<String> {
        let mut own = Process {
            namespace: [0; 256],
            rank: 0,
        };
        // SAFETY: `own` is writable, and the array is empty.
        check("PMIx_Init", unsafe { (self.init)(&mut own, null(), 0) })?;
        let text = self.exchange(Process { rank: 0, ..own }, text);
        // SAFETY: this balances the init above; the library counts them.
        let finished = check("PMIx_Finalize", unsafe { (self.finalize)(null(), 0) });
        text.and_then(|text| finished.map(|()| text))
    }

    fn exchange(&self, rank_0: Process, text: Option<CString>) -> Result<String> {
        let key = CString::new(KEY).map_err(invalid)?;
        if let Some(text) = text {
            let mut value = Value {
                kind: PMIX_STRING,
                string: text.as_ptr().cast_mut(),
                rest: [0; 7],
            };
            // SAFETY: the library is initialised, and copies the key and the string.
            check("PMIx_Put", unsafe {
                (self.put)(PMIX_GLOBAL, key.as_ptr(), &mut value)
            })?;
        }
        // SAFETY: the library is initialised.
        check("PMIx_Commit", unsafe { (self.commit)() })?;
        self.fence()?;
        let text = self.get(&rank_0, &key)?;
        // The value is fetched from rank 0's node on demand, so that must not leave early.
        self.fence()?;
        Ok(text)
    }

    fn fence(&self) -> Result<()> {
        // SAFETY: the library is initialised. No processes means all those of the job.
        check("PMIx_Fence", unsafe { (self.fence)(null(), 0, null(), 0) })
    }

    fn get(&self, from: &Process, key: &CStr) -> Result<String> {
        let mut value: *mut Value = null_mut();
        // SAFETY: the library is initialised, and the pointers are valid for the call.
        check("PMIx_Get", unsafe {
            (self.get)(from, key.as_ptr(), null(), 0, &mut value)
        })?;
        // SAFETY: success hands over a value from `malloc`, and a string's text is from there too.
        // Only the fields that every version has are read, and no reference to the whole is made.
        unsafe {
            if value.is_null() || (*value).kind != PMIX_STRING || (*value).string.is_null() {
                return Err(no_way("PMIx_Get returned no string".into()));
            }
            let text = CStr::from_ptr((*value).string)
                .to_string_lossy()
                .into_owned();
            libc::free((*value).string.cast());
            libc::free(value.cast());
            Ok(text)
        }
    }
}

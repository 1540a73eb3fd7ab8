//! User objects: a destructor that runs once its maker and every graph have let go.

use std::ffi::{c_uint, c_void};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cuda_sys::*;

use super::{Result, SendPtr, put};
use crate::handles::Handles;
use crate::sync::lock;

pub(super) struct UserObject {
    destructor: unsafe extern "C" fn(*mut c_void),
    data: SendPtr<c_void>,
    handle: OnceLock<SendPtr<c_void>>,
    /// The references that the caller owns, which keep it alive through a cycle.
    owned: Mutex<(u64, Option<Arc<UserObject>>)>,
}

static OBJECTS: Handles<Weak<UserObject>> = Handles::new();

impl UserObject {
    pub fn get(handle: cudaUserObject_t) -> Result<Arc<UserObject>> {
        let object = OBJECTS.get(handle).and_then(|object| object.upgrade());
        object.ok_or(cudaErrorInvalidValue)
    }
}

impl Drop for UserObject {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.get() {
            OBJECTS.remove(handle.get());
        }
        let (destructor, data) = (self.destructor, self.data);
        // SAFETY: the C caller promised a function that takes this pointer, on any thread.
        let run = move || unsafe { destructor(data.get()) };
        // As in CUDA, no call waits for it.
        crate::threads::in_background(run);
    }
}

pub(crate) unsafe fn create(
    out: *mut cudaUserObject_t,
    data: *mut c_void,
    destructor: cudaHostFn_t,
    count: c_uint,
    flags: c_uint,
) -> Result {
    if out.is_null() || count == 0 || flags != cudaUserObjectNoDestructorSync.0 {
        return Err(cudaErrorInvalidValue);
    }
    let object = Arc::new(UserObject {
        destructor: destructor.ok_or(cudaErrorInvalidValue)?,
        data: SendPtr(data),
        handle: OnceLock::new(),
        owned: Mutex::default(),
    });
    let handle: cudaUserObject_t = OBJECTS.insert(Arc::new(Arc::downgrade(&object)));
    object.handle.get_or_init(|| SendPtr(handle.cast()));
    retain(handle, count)?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, handle) }
}

pub(crate) fn retain(handle: cudaUserObject_t, count: c_uint) -> Result {
    let object = UserObject::get(handle)?;
    if count == 0 {
        return Err(cudaErrorInvalidValue);
    }
    let mut owned = lock(&object.owned);
    *owned = (owned.0 + u64::from(count), Some(object.clone()));
    Ok(())
}

pub(crate) fn release(handle: cudaUserObject_t, count: c_uint) -> Result {
    let object = UserObject::get(handle)?;
    let mut owned = lock(&object.owned);
    let left = owned.0.checked_sub(count.into()).filter(|_| count > 0);
    owned.0 = left.ok_or(cudaErrorInvalidValue)?;
    if owned.0 == 0 {
        owned.1 = None;
    }
    Ok(())
}

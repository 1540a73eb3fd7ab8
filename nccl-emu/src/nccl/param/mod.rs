//! Reading NCCL's parameters. They belong to the process, and each is read from the environment
//! once. Every string that is handed out lives as long as the process.

mod table;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::sync::{LazyLock, OnceLock};

use nccl_sys::ncclParamHandle_t;

use self::table::{PARAMETERS, Type, Value};
use super::{Failure, Result, not_null, put};
use crate::cuda::SendPtr;

/// A handle is 1 + the index.
fn value(index: usize) -> &'static Value {
    static VALUES: [OnceLock<Value>; PARAMETERS.len()] =
        [const { OnceLock::new() }; PARAMETERS.len()];
    VALUES[index].get_or_init(|| PARAMETERS[index].read())
}

fn bound(handle: ncclParamHandle_t) -> Result<&'static Value> {
    let index = handle
        .addr()
        .checked_sub(1)
        .filter(|&index| index < PARAMETERS.len());
    index
        .map(value)
        .ok_or_else(|| Failure::argument("invalid parameter handle"))
}

fn index_of(key: &str) -> Result<usize> {
    let index = PARAMETERS.iter().position(|parameter| parameter.key == key);
    index.ok_or_else(|| Failure::argument(format!("key \"{key}\" not found in registry")))
}

/// # Safety
/// `key` is null or a C string.
unsafe fn look_up(key: *const c_char) -> Result<usize> {
    not_null(key, "key")?;
    // SAFETY: the caller's promise.
    index_of(&unsafe { CStr::from_ptr(key) }.to_string_lossy())
}

fn listed() -> impl Iterator<Item = usize> {
    let all = index_of("NCCL_PARAM_DUMP_ALL").is_ok_and(|index| value(index).bytes == [1]);
    (0..PARAMETERS.len()).filter(move |&index| all || PARAMETERS[index].published)
}

fn typed(handle: ncclParamHandle_t, ty: Type) -> Result<&'static Value> {
    let value = Some(bound(handle)?).filter(|value| value.ty == ty);
    value.ok_or_else(|| Failure::argument("the parameter has another type"))
}

pub(crate) unsafe fn bind(out: *mut ncclParamHandle_t, key: *const c_char) -> Result {
    // SAFETY: the C caller's pointers.
    unsafe {
        put(
            out,
            "out",
            std::ptr::without_provenance_mut(look_up(key)? + 1),
        )
    }
}

/// For each of the integer types.
pub(crate) unsafe fn integer<T: TryFrom<i8>>(handle: ncclParamHandle_t, out: *mut T) -> Result {
    let (signed, size) = (T::try_from(-1).is_ok(), size_of::<T>());
    typed(handle, Type::Integer { signed, size })?;
    // SAFETY: the C caller's out-pointer, to this many bytes.
    unsafe { bytes(handle, out.cast(), size as c_int, &mut 0) }
}

pub(crate) unsafe fn string(handle: ncclParamHandle_t, out: *mut *const c_char) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "out", typed(handle, Type::Text)?.text.as_ptr()) }
}

pub(crate) unsafe fn bytes(
    handle: ncclParamHandle_t,
    out: *mut c_void,
    room: c_int,
    len: *mut c_int,
) -> Result {
    let bytes = &bound(handle)?.bytes;
    not_null(out, "out")?;
    if room < bytes.len() as c_int {
        return Err(Failure::argument(format!(
            "the parameter has {} bytes, and there is room for {room}",
            bytes.len()
        )));
    }
    // SAFETY: the C caller's out-pointers, the first to `room` bytes.
    unsafe {
        put(len, "len", bytes.len() as c_int)?;
        out.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
    }
    Ok(())
}

pub(crate) unsafe fn by_key(
    key: *const c_char,
    out: *mut *const c_char,
    len: *mut c_int,
) -> Result {
    // SAFETY: the C caller's pointers.
    unsafe {
        put(out, "value", std::ptr::null())?;
        put(len, "valueLen", 0)?;
        let text = &value(look_up(key)?).text;
        put(out, "value", text.as_ptr())?;
        put(len, "valueLen", text.count_bytes() as c_int)
    }
}

pub(crate) unsafe fn keys(out: *mut *mut *const c_char, len: *mut c_int) -> Result {
    static KEYS: LazyLock<Vec<SendPtr<c_char>>> = LazyLock::new(|| {
        let key = |index: usize| CString::new(PARAMETERS[index].key).unwrap_or_default();
        listed()
            .map(|index| SendPtr(key(index).into_raw()))
            .collect()
    });
    // SAFETY: the C caller's out-pointers.
    unsafe {
        put(len, "tableLen", KEYS.len() as c_int)?;
        put(out, "table", KEYS.as_ptr().cast_mut().cast())
    }
}

pub(crate) fn dump() {
    let mut text = String::from("=== ncclParam Registry Dump ===\n");
    for index in listed() {
        let (key, value) = (PARAMETERS[index].key, value(index).text.to_string_lossy());
        text += &format!("{key}\n    Current value={value}\n\n");
    }
    let _ = std::io::stdout().write_all(text.as_bytes());
}

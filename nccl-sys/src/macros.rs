//! The macros that bindgen cannot translate.
//!
//! NCCL reads `size` bytes of a struct and resets the fields that are newer than `version`. So the
//! initialisers state the version of the structs, whichever header the build found.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::bindings::*;

/// The communicator that is none, as `ncclCommSplit` returns for [`NCCL_SPLIT_NOCOLOR`].
pub const NCCL_COMM_NULL: ncclComm_t = ptr::null_mut();

/// Leaves an integer field of a config to NCCL.
pub const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;

/// Leaves a pointer field of a config to NCCL. Cast it to the field's type.
pub const NCCL_CONFIG_UNDEF_PTR: *mut c_void = ptr::null_mut();

/// A float field that NCCL has not written.
pub const NCCL_UNDEF_FLOAT: f32 = -1.0;

/// The code that `ncclGetVersion` gives for a version.
///
/// ```
/// assert_eq!(nccl_sys::NCCL_VERSION(2, 18, 3), 21803);
/// ```
#[allow(non_snake_case)]
pub const fn NCCL_VERSION(major: c_int, minor: c_int, patch: c_int) -> c_int {
    let scale = if major <= 2 && minor <= 8 {
        1000
    } else {
        10000
    };
    major * scale + minor * 100 + patch
}

/// A communicator's config with every choice left to NCCL, which refuses a zeroed one.
pub const NCCL_CONFIG_INITIALIZER: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: LAYOUT_VERSION,
    blocking: NCCL_CONFIG_UNDEF_INT,
    cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
    minCTAs: NCCL_CONFIG_UNDEF_INT,
    maxCTAs: NCCL_CONFIG_UNDEF_INT,
    netName: ptr::null(),
    splitShare: NCCL_CONFIG_UNDEF_INT,
    trafficClass: NCCL_CONFIG_UNDEF_INT,
    commName: ptr::null(),
    collnetEnable: NCCL_CONFIG_UNDEF_INT,
    CTAPolicy: NCCL_CONFIG_UNDEF_INT,
    shrinkShare: NCCL_CONFIG_UNDEF_INT,
    nvlsCTAs: NCCL_CONFIG_UNDEF_INT,
    nChannelsPerNetPeer: NCCL_CONFIG_UNDEF_INT,
    nvlinkCentricSched: NCCL_CONFIG_UNDEF_INT,
    graphUsageMode: NCCL_CONFIG_UNDEF_INT,
    numRmaCtx: NCCL_CONFIG_UNDEF_INT,
    maxP2pPeers: NCCL_CONFIG_UNDEF_INT,
    graphStreamOrdering: NCCL_CONFIG_UNDEF_INT,
    launchOrderImplicit: NCCL_CONFIG_UNDEF_INT,
    numRmaSig: NCCL_CONFIG_UNDEF_INT,
    rmaEagerInit: NCCL_CONFIG_UNDEF_INT,
    hostCftMode: NCCL_CONFIG_UNDEF_INT,
    nvlsHostMode: NCCL_CONFIG_UNDEF_INT,
};

/// One collective's config with every choice left to its communicator.
pub const NCCL_COLLCONFIG_INITIALIZER: ncclCollConfig_t = ncclCollConfig_t {
    size: size_of::<ncclCollConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: LAYOUT_VERSION,
    ext: ptr::null_mut(),
    minCTAs: NCCL_CONFIG_UNDEF_INT,
    maxCTAs: NCCL_CONFIG_UNDEF_INT,
    nvlsCTAs: NCCL_CONFIG_UNDEF_INT,
    cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
    algSelection: ptr::null(),
    forceAlgSelection: 1,
    CTAPolicy: NCCL_CONFIG_UNDEF_INT,
    userProfilerTag: 0,
    launchCompletionEvent: ptr::null_mut(),
};

/// What `ncclGroupSimulateEnd` takes and fills in.
pub const NCCL_SIM_INFO_INITIALIZER: ncclSimInfo_t = ncclSimInfo_t {
    size: size_of::<ncclSimInfo_t>(),
    magic: 0x7468_5283,
    version: LAYOUT_VERSION,
    estimatedTime: NCCL_UNDEF_FLOAT,
};

/// A config for `ncclSetEncryption` that turns encryption off.
pub const NCCL_ENCRYPTION_CONFIG_INITIALIZER: ncclEncryptionConfig_t = ncclEncryptionConfig_t {
    size: size_of::<ncclEncryptionConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: LAYOUT_VERSION,
    mode: NCCL_ENCRYPTION_MODE_NONE.0 as c_int,
    psk: ptr::null(),
};

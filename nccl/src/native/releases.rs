//! The first release of NCCL that has each function.

/// The oldest release that this crate supports. It has every function that is not listed here.
const OLDEST: (u32, u32) = (18, 1);

/// The minor and patch number.
pub(crate) fn first_release_with(function: &str) -> (u32, u32) {
    match function {
        "ncclMemAlloc" | "ncclMemFree" | "ncclCommRegister" | "ncclCommDeregister" => (19, 1),
        "ncclGroupSimulateEnd" => (22, 3),
        "ncclCommInitRankScalable" => (23, 4),
        "ncclResetDebugInit" => (24, 3),
        "ncclCommShrink" | "ncclCommWindowRegister" | "ncclCommWindowDeregister" => (27, 3),
        "ncclAlltoAll" | "ncclGather" | "ncclScatter" => (28, 3),
        "ncclCommRevoke" => (28, 7),
        "ncclCommGetUniqueId" | "ncclCommGrow" | "ncclWinGetUserPtr" => (29, 2),
        "ncclPutSignal" | "ncclSignal" | "ncclWaitSignal" => (29, 2),
        "ncclCommSuspend" | "ncclCommResume" | "ncclCommMemStats" => (29, 7),
        name if name.starts_with("ncclParam") => (30, 4),
        "ncclCommInitRankConfig" => OLDEST,
        name if name.ends_with("Config") => (31, 2),
        "ncclSetEncryption" => (32, 3),
        _ => OLDEST,
    }
}

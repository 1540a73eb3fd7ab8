//! The names under which NVIDIA ships each library.

use std::ops::Range;

/// One of the two C libraries that have bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    /// NCCL: `nccl.h` and `libnccl`.
    Nccl,
    /// The CUDA runtime: `cuda_runtime_api.h` and `libcudart`.
    Cudart,
}

impl Component {
    /// The variable that names the library file, ahead of any search.
    pub fn library_variable(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL_RS_LIBNCCL",
            Self::Cudart => "NCCL_RS_LIBCUDART",
        }
    }

    /// The file names of the supported major versions, newest first.
    ///
    /// They carry the version, as wheels and run-time packages have no plain `.so`.
    pub fn library_names(self, windows: bool) -> &'static [&'static str] {
        match (self, windows) {
            (Self::Nccl, false) => &["libnccl.so.2"],
            (Self::Nccl, true) => &["nccl.dll"],
            (Self::Cudart, false) => &["libcudart.so.13", "libcudart.so.12"],
            (Self::Cudart, true) => &["cudart64_13.dll", "cudart64_12.dll"],
        }
    }

    pub(crate) fn link_name(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Cudart => "cudart",
        }
    }

    pub(crate) fn header_name(self) -> &'static str {
        match self {
            Self::Nccl => "nccl.h",
            Self::Cudart => "cuda_runtime_api.h",
        }
    }

    pub(crate) fn include_variable(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL_INCLUDE_DIR",
            Self::Cudart => "CUDA_INCLUDE_DIR",
        }
    }

    /// The variables that name an installation of this very component.
    pub(crate) fn home_variables(self) -> [&'static str; 2] {
        match self {
            Self::Nccl => ["NCCL_HOME", "NCCL_ROOT"],
            Self::Cudart => ["CUDA_HOME", "CUDA_PATH"],
        }
    }

    /// Where the wheels put it, under `site-packages/nvidia`.
    pub(crate) fn wheel_folders(self) -> &'static [&'static str] {
        match self {
            Self::Nccl => &["nccl"],
            Self::Cudart => &["cu13", "cuda_runtime"],
        }
    }

    pub(crate) fn version_macro(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL_VERSION_CODE",
            Self::Cudart => "CUDART_VERSION",
        }
    }

    /// The supported values of the version macro, and the same in words.
    pub(crate) fn supported(self) -> (Range<u32>, &'static str) {
        match self {
            Self::Nccl => (21800..30000, "NCCL 2.18 or a later 2.x"),
            Self::Cudart => (12000..14000, "CUDA 12 or 13"),
        }
    }

    /// Spells out a value of the version macro.
    pub(crate) fn describe(self, code: u32) -> String {
        // Up to 2.8, NCCL's code had one digit for the minor version.
        let major = if code < 10000 { 1000 } else { 10000 };
        match self {
            Self::Nccl => format!(
                "NCCL {}.{}.{}",
                code / major,
                code % major / 100,
                code % 100
            ),
            Self::Cudart => format!("CUDA {}.{}", code / 1000, code % 1000 / 10),
        }
    }
}

//! `Debug` for the types that hold a union, for which bindgen derives none.

use std::fmt;

use crate::{ncclConfigExt_t, ncclConfigExtVal};

/// Shows no field, as only the vendor knows which is in use.
impl fmt::Debug for ncclConfigExtVal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ncclConfigExtVal").finish_non_exhaustive()
    }
}

impl fmt::Debug for ncclConfigExt_t {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ncclConfigExt_t")
            .field("next", &self.next)
            .field("key", &self.key)
            .field("val", &self.val)
            .finish()
    }
}

//! Uneven counts, and types chosen at run time.

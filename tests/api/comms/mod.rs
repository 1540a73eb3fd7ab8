//! Communicators, their configs and meshes.

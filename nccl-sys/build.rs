//! Generates the bindings, or picks the checked-in ones.

fn main() {
    nccl_build::run(nccl_build::Component::Nccl);
}

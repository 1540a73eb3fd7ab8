//! A user's program: `builds.rs` builds it under each set of features and variables.

fn main() {
    println!("nccl: {}", nccl_sys::BINDINGS_SOURCE);
    println!("cuda: {}", cuda_sys::BINDINGS_SOURCE);
    println!(
        "headers: {} {}",
        nccl_sys::NCCL_VERSION_CODE,
        cuda_sys::CUDART_VERSION
    );

    // Older headers have neither the field, nor the constant, nor the function.
    let mut config = nccl_sys::NCCL_CONFIG_INITIALIZER;
    config.nvlsHostMode = 0;
    let _ = (nccl_sys::ncclFloat8e5m2, |api: nccl_sys::Api| {
        api.ncclSetEncryption
    });
    println!("config: {} bytes, version {}", config.size, config.version);

    #[cfg(feature = "link")]
    {
        let (mut nccl, mut cuda) = (0, 0);
        // SAFETY: both are valid for a write.
        unsafe {
            nccl_sys::ncclGetVersion(&mut nccl);
            cuda_sys::cudaRuntimeGetVersion(&mut cuda);
        }
        println!("linked: {nccl} {cuda}");
        let loaded = nccl_sys::Library::load()
            .unwrap()
            .api()
            .ncclGetVersion
            .unwrap();
        assert_eq!(loaded as *const (), nccl_sys::ncclGetVersion as *const ());
    }
}

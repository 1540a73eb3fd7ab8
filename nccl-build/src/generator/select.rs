//! What bindgen is asked for, and the changes that make its output the same for every version.

use bindgen::callbacks::{IntKind, ParseCallbacks};
use bindgen::{Builder, EnumVariation, Formatter, RustEdition, RustTarget};
use syn::punctuated::Punctuated;
use syn::visit_mut::VisitMut;
use syn::{Attribute, Fields, Ident, Item, Token, Type, parse_quote};

use super::bindings::grows;
use crate::{Component, Header};

/// Stand-ins for the headers that NVIDIA's include and a machine may lack.
const STUBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/stubs");

/// The cudart functions whose exported name and signature are the same in CUDA 12 and 13.
const CUDA_FUNCTIONS: [&str; 16] = [
    "cuda(GetDevice|SetDevice|GetDeviceCount|MemGetInfo|PointerGetAttributes)",
    "cudaDevice(GetAttribute|GetPCIBusId|GetByPCIBusId|Synchronize|GetStreamPriorityRange)",
    "cudaDevice(CanAccessPeer|EnablePeerAccess|GetDefaultMemPool|GetMemPool)",
    "cuda(Malloc|Free|MallocAsync|FreeAsync|MallocFromPoolAsync)",
    "cudaMemPool(Create|Destroy|SetAttribute|GetAttribute|SetAccess|TrimTo)",
    "cuda(MallocHost|HostAlloc|FreeHost|HostRegister|HostUnregister)",
    "cuda(Memcpy|MemcpyAsync|MemcpyPeerAsync|Memset|MemsetAsync)",
    "cuda(LaunchHostFunc|LaunchKernel|GetDriverEntryPoint)",
    "cudaStream(Create|CreateWithFlags|CreateWithPriority|Destroy|Synchronize|Query|WaitEvent)",
    "cudaStream(GetId|BeginCapture|EndCapture|IsCapturing)",
    "cudaEvent(Create|CreateWithFlags|Record|RecordWithFlags)",
    "cudaEvent(Query|Synchronize|Destroy|ElapsedTime)",
    "cuda(ThreadExchangeStreamCaptureMode|UserObjectCreate)",
    "cudaGraph(Instantiate|InstantiateWithFlags|Launch|Upload|Destroy|ExecDestroy|RetainUserObject)",
    "cuda(GetErrorString|GetErrorName|GetLastError|PeekAtLastError)",
    "cuda(Runtime|Driver)GetVersion",
];

/// The flags of those functions, which their signatures do not mention.
const CUDA_FLAG_MACROS: &str =
    "cuda(HostAlloc|HostRegister|PeerAccess|Event).*|cudaStream(Default|NonBlocking)";
const CUDA_FLAG_ENUMS: &str = "cuda(GetDriverEntryPoint|GraphInstantiate|UserObject(Retain)?)Flags";

pub(super) fn builder(header: &Header) -> Builder {
    let common = Builder::default()
        .header(header.path().to_string_lossy())
        .clang_args(["-ffreestanding", "-isystem", &format!("{STUBS}/libc")])
        .rust_target(RustTarget::stable(85, 0).unwrap_or_default())
        .rust_edition(RustEdition::Edition2024)
        .formatter(Formatter::None)
        .use_core()
        .generate_comments(false)
        .generate_cstr(true)
        .layout_tests(false)
        .derive_default(true)
        .derive_eq(true)
        .derive_hash(true)
        .default_enum_style(EnumVariation::NewType {
            is_bitfield: false,
            is_global: true,
        })
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(MacroTypes));
    match header.component {
        Component::Nccl => common
            .clang_arg(format!("-I{STUBS}/cuda"))
            // ncclResetDebugInit is declared only with this.
            .clang_arg("-DNCCL_OS_LINUX")
            .allowlist_item("nccl.*|NCCL_.*")
            // bindgen would make it an f64, and the field is a float.
            .blocklist_item("NCCL_UNDEF_FLOAT"),
        Component::Cudart => common
            .clang_arg(format!("-I{}", header.folder.display()))
            // CUDA 12's wheels keep crt/ with the compiler.
            .clang_arg(format!(
                "-I{}/../../cuda_nvcc/include",
                header.folder.display()
            ))
            .allowlist_function(CUDA_FUNCTIONS.join("|"))
            .allowlist_var(CUDA_FLAG_MACROS)
            .allowlist_var("CUDART_VERSION")
            .allowlist_type(CUDA_FLAG_ENUMS),
    }
}

/// Gives each macro the type of the parameter or field that takes it.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, _: i64) -> Option<IntKind> {
        Some(match name {
            "NCCL_UNIQUE_ID_BYTES" | "NCCL_WIN_REQUIRED_ALIGNMENT" => IntKind::Custom {
                name: "usize",
                is_signed: false,
            },
            "NCCL_API_MAGIC" => IntKind::UInt,
            _ if name.starts_with("cuda") => IntKind::UInt,
            _ => IntKind::Int,
        })
    }
}

pub(super) fn normalise(component: Component, file: &mut syn::File) {
    StableNames.visit_file_mut(file);
    // nccl-sys takes these from cuda-sys. On bindgen's blocklist they would cost the structs that
    // hold them their derives.
    let imported =
        |name: &Ident| component == Component::Nccl && !name.to_string().starts_with("nccl");
    file.items.retain(|item| match item {
        Item::Struct(item) => !imported(&item.ident),
        Item::Type(alias) => {
            let name = &alias.ident;
            !imported(name) && *alias.ty != parse_quote!(#name)
        }
        // What is left of `typedef enum cudaError cudaError_t`.
        Item::Use(_) => false,
        // It counts the attributes, so it differs between versions.
        Item::Const(constant) => constant.ident != "cudaDevAttrMax",
        _ => true,
    });
    for item in &mut file.items {
        if let Item::Struct(item) = item
            && item.ident == "cudaPointerAttributes"
            && let Fields::Named(fields) = &mut item.fields
            && fields
                .named
                .last()
                .is_some_and(|f| f.ident == Some(parse_quote!(hostPointer)))
        {
            // CUDA 13 writes this much more than CUDA 12 declares.
            fields
                .named
                .push(parse_quote!(pub reserved: [::core::ffi::c_long; 8usize]));
        }
    }
    leave_room(file);
}

/// Lets a later release append fields to the configs, as NCCL does. They also lose bindgen's
/// `Default`, which is all zeros, and which NCCL refuses.
fn leave_room(file: &mut syn::File) {
    let mut configs = Vec::<Type>::new();
    for item in &mut file.items {
        if let Item::Struct(item) = item
            && grows(item)
        {
            item.attrs.iter_mut().for_each(drop_default);
            item.attrs.push(parse_quote!(#[non_exhaustive]));
            let name = &item.ident;
            configs.push(parse_quote!(#name));
        }
    }
    file.items
        .retain(|item| !matches!(item, Item::Impl(item) if configs.contains(&item.self_ty)));
}

fn drop_default(attribute: &mut Attribute) {
    if attribute.path().is_ident("derive")
        && let Ok(names) =
            attribute.parse_args_with(Punctuated::<Ident, Token![,]>::parse_terminated)
    {
        let kept = names.iter().filter(|name| *name != "Default");
        *attribute = parse_quote!(#[derive(#(#kept),*)]);
    }
}

/// Replaces struct tags, which change between versions, with the names that programs use.
struct StableNames;

impl VisitMut for StableNames {
    fn visit_ident_mut(&mut self, ident: &mut Ident) {
        let name = ident.to_string();
        let stable = match name.as_str() {
            "cudaError" | "ncclConfigExt" => format!("{name}_t"),
            "ncclConfigExt__bindgen_ty_1" => "ncclConfigExtKey".to_owned(),
            "ncclConfigExt__bindgen_ty_2" => "ncclConfigExtVal".to_owned(),
            "ncclWindow_vidmem" => "ncclWindow".to_owned(),
            _ => match name.rsplit_once("_v") {
                Some((stem, code)) if code.len() == 5 && code.parse::<u32>().is_ok() => {
                    format!("{stem}_t")
                }
                _ => return,
            },
        };
        *ident = Ident::new(&stable, ident.span());
    }
}

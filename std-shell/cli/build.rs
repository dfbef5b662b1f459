//! How the two programs are linked.

fn main() {
    // Debuggers find these even once the programs are stripped.
    for symbol in ["__jit_debug_descriptor", "__jit_debug_register_code"] {
        println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol={symbol}");
    }
    // Loading libgcc_s takes a tenth of the executor's start-up. With a private copy for Rust's
    // panics, that waits until JIT'd code needs it.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        let private_copy = "-Wl,--whole-archive,-lgcc_eh,--no-whole-archive";
        println!("cargo::rustc-link-arg-bin=jitport-executor={private_copy}");
    }
}

//! Tells the linker what cargo does not know about the shared library.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Otherwise a program that links it by its path would record that path.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libjitport_ffi.so");
        // Its threads and thread-local destructors may outlive a `dlclose`.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}

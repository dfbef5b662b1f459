//! Names the shared library, so that a program which links it by its path does not record that.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libjitport_ffi.so");
    }
    println!("cargo::rerun-if-changed=build.rs");
}

fn main() {
    // The target's default is position-independent, and with no C library nothing would relocate it.
    println!("cargo::rustc-link-arg=--no-pie");
    println!("cargo::rerun-if-changed=build.rs");
}

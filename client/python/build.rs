fn main() {
    // The simulator's functions have CANN's names, and must not meet torch_npu's in one process.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    println!("cargo::rerun-if-changed=build.rs");
}

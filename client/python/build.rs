fn main() {
    // The simulator's functions have CANN's names, and must not clash with torch_npu's in one process.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    println!("cargo::rerun-if-changed=build.rs");
}

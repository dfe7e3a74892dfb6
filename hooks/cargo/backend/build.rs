// Compiles the C++ shim and links libtorch, as torch-sys does for tch-rs.
use std::process::Command;

fn main() {
    let out = std::env::var("OUT_DIR").unwrap();
    // `emit cflags` prints quoted shell words, hence the eval.
    let script = r#"flags=$(provision emit cflags) && eval "set -- $flags" &&
        ${CXX:-c++} "$@" -O1 -fPIC -c src/shim.cpp -o "$OUT_DIR/shim.o" &&
        ar rcs "$OUT_DIR/libshim.a" "$OUT_DIR/shim.o" &&
        provision emit cargo"#;
    println!("cargo:rerun-if-changed=src/shim.cpp");
    println!("cargo:rustc-link-search=native={out}");
    println!("cargo:rustc-link-lib=static=shim");
    assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    println!("cargo:rustc-link-lib=stdc++");
}

// Cargo does not pass a dependency's link arguments on, so the package that makes the binary
// prints them itself. This file is all that a project on tch-rs needs.
fn main() {
    let status = std::process::Command::new("provision").args(["emit", "cargo"]).status();
    assert!(status.expect("provision is not on the PATH").success());
}

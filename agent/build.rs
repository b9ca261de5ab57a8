//! Compiles the init as a static program, which the agent embeds. Cargo cannot yet
//! build a dependency with its own linking options, so this calls rustc itself.

use std::{env, error::Error, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=init/src");
    println!("cargo::rerun-if-changed=../common/wire/src");
    let out = env::var("OUT_DIR")?;
    let library = format!("{out}/libremuda_wire.rlib");
    rustc(&[
        "../common/wire/src/lib.rs",
        "--crate-name=remuda_wire",
        "--crate-type=rlib",
        "-o",
        &library,
    ])?;
    let extern_flag = format!("--extern=remuda_wire={library}");
    let program = format!("{out}/init");
    rustc(&["init/src/main.rs", &extern_flag, "-Clto", "-Cstrip=symbols", "-o", &program])
}

fn rustc(arguments: &[&str]) -> Result<(), Box<dyn Error>> {
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "--target", &env::var("TARGET")?])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Ctarget-feature=+crt-static"])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(arguments)
        .status()?;
    if !status.success() {
        return Err("the init did not build; it needs the static C library \
                    (libc6-dev on Debian and Ubuntu, glibc-static on Fedora and RHEL)"
            .into());
    }
    Ok(())
}

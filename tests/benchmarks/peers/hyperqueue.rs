//! HyperQueue, which its Python package starts and drives.

use std::process::Command;

/// `what` is a function of `drive_hyperqueue.py`.
pub fn measure(what: &str) -> Option<f64> {
    let sandbox = crate::sandbox();
    let python = |arguments: &[&str]| {
        Command::new("python3").args(arguments).current_dir(sandbox.path("")).output().ok()
    };
    python(&["-c", "import hyperqueue"]).filter(|found| found.status.success())?;
    let output = python(&["-c", include_str!("drive_hyperqueue.py"), what]).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap().lines().last().unwrap().parse().unwrap())
}

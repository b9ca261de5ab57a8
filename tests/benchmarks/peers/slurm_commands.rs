//! The whole time of `sbatch`, `squeue` and `scancel`, with a short queue and a long one.
//!
//! Each cluster has one node, which is drained, so every job waits.

use std::{process::Command, time::Instant};

use remuda_harness::figures::median;

use crate::{load, slurm::Slurm, table};

const QUEUE_LENGTHS: [usize; 2] = [10, 10_000];
const TURNS: usize = 41;
const COMMANDS: [&str; 3] = ["sbatch", "squeue", "scancel"];

/// Makes a command from its name and its arguments, which are split at spaces.
type MakeCommand<'a> = Box<dyn Fn(&str, &str) -> Command + 'a>;

/// One implementation of Slurm's commands.
struct Side<'a> {
    command: MakeCommand<'a>,
    /// The times so far, for each of [`COMMANDS`].
    times_ms: [Vec<f64>; 3],
}

impl Side<'_> {
    /// Returns the command's output, and its time.
    fn call(&self, program: &str, arguments: &str) -> (String, f64) {
        let mut command = (self.command)(program, arguments);
        let start = Instant::now();
        let output = command.output().unwrap();
        let ms = start.elapsed().as_secs_f64() * 1000.0;
        assert!(output.status.success(), "{program} {arguments}: {output:?}");
        (String::from_utf8(output.stdout).unwrap(), ms)
    }

    fn submit(&self) -> (String, f64) {
        self.call("sbatch", "--parsable --output=/dev/null --wrap=true")
    }

    fn take_turn(&mut self, queued: usize) {
        let (listing, squeue) = self.call("squeue", "");
        assert_eq!(listing.lines().count(), queued + 1);
        let (id, sbatch) = self.submit();
        let (_, scancel) = self.call("scancel", &id);
        for (times, ms) in self.times_ms.iter_mut().zip([sbatch, squeue, scancel]) {
            times.push(ms);
        }
    }

    fn take_medians(&mut self) -> [f64; 3] {
        std::mem::take(&mut self.times_ms).map(median)
    }
}

pub fn measure() {
    let cluster = load::cluster(&[0]);
    cluster.admin.call(&["drain", "a"]).ok();
    let links = cluster.shared("bin");
    cluster.admin.call(&["slurm", "link", links.to_str().unwrap()]).ok();
    let of_remuda = |program: &str, arguments: &str| {
        let mut cli = cluster.alice.clone();
        cli.binary = links.join(program);
        cli.command(&arguments.split_whitespace().collect::<Vec<_>>())
    };
    let slurm = Slurm::start();
    let mut sides = vec![Side { command: Box::new(of_remuda), times_ms: Default::default() }];
    if let Some(slurm) = &slurm {
        let of_slurm = |program: &str, arguments: &str| slurm.command(program, arguments);
        let side = Side { command: Box::new(of_slurm), times_ms: Default::default() };
        side.call("scontrol", "update nodename=one state=drain reason=benchmark");
        sides.push(side);
    }

    let mut queued = 0;
    for length in QUEUE_LENGTHS {
        for side in &sides {
            for _ in queued..length {
                side.submit();
            }
        }
        queued = length;
        for _ in 0..TURNS {
            for side in &mut sides {
                side.take_turn(queued);
            }
        }
        let medians: Vec<_> = sides.iter_mut().map(Side::take_medians).collect();
        for (position, command) in COMMANDS.iter().enumerate() {
            let measure = format!("`{command}`, with {length} jobs queued");
            let of_slurm = medians.get(1).map(|times| times[position]);
            table::compared(&measure, " ms", medians[0][position], "Slurm", of_slurm);
        }
    }
}

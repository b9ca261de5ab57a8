//! A mutation fuzzer for every parser that remuda has of its own. No parser may panic, and what
//! a parser accepts must also survive the next step, such as scheduling.
//!
//! It lives in this crate because the crate's tests can reach all those parsers.

use std::{fmt::Display, panic::catch_unwind, str::FromStr, sync::mpsc, time::Duration};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{
        error::UserError,
        hostlist, limits,
        time::{TimeZone, Timestamp},
        units::{Bytes, Cpus, Seconds},
    },
    job::{
        array::Array,
        spec::{Accepted, Identity, JobSpec, Mount},
    },
    policy::Policy,
};
use remuda_submit::{
    builder::{JobBuilder, SubmitContext},
    job_file, sbatch,
    values::{self, Port},
};

use crate::{
    ReplayOptions, Source, read_trace, replay,
    replay::simulation::Simulation,
    tests::node_count,
    traces::{model::Node, nodes::inventory},
};

/// The number of inputs for each parser, unless `FUZZ_INPUTS` is set.
const DEFAULT_INPUTS: u64 = 500;
/// Accepted inputs join the corpus and are mutated further, which reaches deeper than starting
/// from the examples each time.
const MAX_CORPUS: usize = 500;
const MAX_INPUT_LENGTH: usize = 4000;
/// Numbers at the edges of the integer and float types.
const NUMBERS: &str = "0 -0 -1 1 00 0.0 0.0001 0.5 1e3 1e308 1e-400 NaN inf 255 256 65535 65536 1000000 2147483647 2147483648 4294967295 4294967296 \
                       9007199254740993 9223372036854775807 9223372036854775808 -9223372036854775808 18446744073709551615 18446744073709551616 \
                       340282366920938463463374607431768211456 ９ ٣";
/// Text that is special in one of the formats, or awkward as Unicode.
const MARKS: [&str; 44] = [
    "\n", "\r", "\t", " ", "  ", "\0", ",", ";", "|", ":", ": ", "-", "- ", "--", "=", "%", "%%",
    "*", "&a ", "*a", "!", "#", "\"", "'", "\\", "[", "]", "{", "}", "(", "$", "~", "/", "..", ".",
    "+", "?", "é", "ß", "İ", "\u{feff}", "\u{2028}", "😀", "\n---\n",
];

/// Makes one random change to `input`.
fn mutate(rng: &mut Pcg64, input: &mut Vec<u8>, corpus: &[Vec<u8>]) {
    let start = rng.random_range(0..=input.len());
    let span = |rng: &mut Pcg64, max_length: usize| {
        start..input.len().min(start + rng.random_range(0..=max_length))
    };
    let (replaced, replacement): (_, Vec<u8>) = match rng.random_range(0..8) {
        // Delete some bytes.
        0 => (span(rng, 12), Vec::new()),
        // Insert or overwrite with a random byte, or with special text.
        1 => (span(rng, 1), vec![rng.random()]),
        2 | 3 => (span(rng, 1), MARKS.choose(rng).unwrap().as_bytes().into()),
        // Repeat some bytes.
        4 => (start..start, input[span(rng, 30)].repeat(rng.random_range(1..40))),
        // Copy a piece of another input.
        5 => {
            let other = corpus.choose(rng).unwrap();
            let from = rng.random_range(0..=other.len());
            let replaced = span(rng, 10);
            let to = other.len().min(from + rng.random_range(1..60));
            (replaced, other[from..to].into())
        }
        // Replace the next number.
        _ => {
            let from = start + input[start..].iter().take_while(|b| !b.is_ascii_digit()).count();
            let digits = input[from..].iter().take_while(|b| b.is_ascii_digit()).count();
            let numbers: Vec<&str> = NUMBERS.split(' ').collect();
            (from..from + digits, numbers.choose(rng).unwrap().as_bytes().into())
        }
    };
    input.splice(replaced, replacement);
}

/// Starts a thread that is sent each input. If no next input follows within 10 s, the thread
/// prints the last one and ends the process.
fn start_watchdog() -> mpsc::Sender<Vec<u8>> {
    let (sender, inputs) = mpsc::channel::<Vec<u8>>();
    std::thread::spawn(move || {
        let mut current = Vec::new();
        loop {
            match inputs.recv_timeout(Duration::from_secs(10)) {
                Ok(next) => current = next,
                Err(mpsc::RecvTimeoutError::Timeout) => break,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
        println!("this input takes more than 10 s: {:?}", String::from_utf8_lossy(&current));
        std::process::exit(1);
    });
    sender
}

fn number_from_environment(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Calls `parse` with mutations of the examples. `parse` returns whether it accepted the input.
fn fuzz(examples: &[&str], parse: fn(&[u8]) -> bool) {
    for example in examples {
        assert!(parse(example.as_bytes()), "this example is refused:\n{example}");
    }
    let input_count = number_from_environment("FUZZ_INPUTS", DEFAULT_INPUTS);
    let seed = number_from_environment("FUZZ_SEED", 1);
    let mut rng = Pcg64::seed_from_u64(seed);
    let mut corpus: Vec<Vec<u8>> = examples.iter().map(|text| text.as_bytes().to_vec()).collect();
    // The default run shares the machine with other tests, so it is not timed.
    let watchdog = (input_count > DEFAULT_INPUTS).then(start_watchdog);
    let mut accepted = 0;
    for _ in 0..input_count {
        let choices = if rng.random_bool(0.3) { examples.len() } else { corpus.len() };
        let mut input = corpus[rng.random_range(0..choices)].clone();
        for _ in 0..rng.random_range(1..=3) {
            mutate(&mut rng, &mut input, &corpus);
        }
        if let Some(watchdog) = &watchdog {
            watchdog.send(input.clone()).unwrap();
        }
        let Ok(is_accepted) = catch_unwind(|| parse(&input)) else {
            panic!("with seed {seed}, the input was {:?}", String::from_utf8_lossy(&input));
        };
        if is_accepted && input.len() < MAX_INPUT_LENGTH {
            accepted += 1;
            corpus.push(input);
            if corpus.len() > MAX_CORPUS {
                corpus.swap_remove(rng.random_range(examples.len()..MAX_CORPUS));
            }
        }
    }
    println!("seed {seed}: {accepted} of {input_count} inputs were accepted");
    assert!(accepted > 0 && accepted < input_count);
}

/// Returns whether `fill` builds a job. Such a job must survive a round trip through JSON, and
/// the scheduler must accept or refuse it without a panic.
fn builds_a_job(fill: impl FnOnce(&mut JobBuilder) -> Result<(), UserError>) -> bool {
    let now = Timestamp::from_millis(1_900_000_000_000);
    let mut builder = JobBuilder::new(SubmitContext {
        folder: "/work".into(),
        home: Some("/home/ada".into()),
        now,
        zone: TimeZone::UTC,
    });
    let Ok(spec) = fill(&mut builder).and_then(|()| builder.finish()) else { return false };
    assert_eq!(
        serde_json::from_slice::<JobSpec>(&serde_json::to_vec(&spec).unwrap()).unwrap(),
        spec
    );
    if spec.check().is_ok() {
        let nodes = ["gpu01", "gpu02"].map(|name| Node {
            name: name.parse().unwrap(),
            inventory: inventory(Cpus::whole(64), Bytes::gib(512), 8, Some("H100")),
        });
        let mut scheduler = Simulation::new(&nodes, &Policy::default()).unwrap().scheduler;
        let user = Identity { name: "ada".parse().unwrap(), uid: 1000, gid: 1000, home: None };
        if scheduler.submit(now, Accepted::new(user, spec), false).is_ok() {
            scheduler.advance(now);
        }
    }
    true
}

#[test]
fn job_files() {
    let flat = "name: a\nimage: org/x:2.5\ncommand: [python, t.py, --lr, 1e-3]\nenv: {A: 090, B: null}\ngpus: h100:2\ncpus: 4\nmemory: 16G\ntime: 12h\ngrace: 5m\n\
                mounts: [../data:/data:ro]\nworkdir: ~/run\noutput: out.log\npriority: 3\nretries: 2\nretry_delay: 10s\non_node_loss: wait\ndeadline: 2031-05-17 09:00\n";
    let roles = "workspace: {git: \"https://example.org/r.git\", ref: main}\noutputs: [out/, \"*.pt\"]\ncheckpoint: ck\nlocality: spread\nports: [8888]\nsecrets: [KEY]\nroles:\n  \
                 ps: {replicas: 1, cpus: 0.5, memory: 8G, command: python ps.py, auxiliary: true}\n  worker:\n    replicas: 2-4\n    gpus: 1\n    gpu_memory: 16G\n    \
                 hosts: gpu[01-02]\n    command: |\n      echo a\n      echo 'b'\n";
    let array = r#"{"array": "0-49:2%8", "gpus": 0.25, "command": "true", "speculate": true, "inputs": [{"url": "https://example.org/a.tgz", "to": "data"}], "signal": "USR1"}"#;
    fuzz(&[flat, roles, array], |input| builds_a_job(|builder| job_file::read(input, builder)));
}

#[test]
fn sbatch_scripts() {
    let nodes = "#!/bin/bash\n#SBATCH -J a --nodes=1-2 --ntasks-per-node=4 -c 2\n#SBATCH --gres=gpu:h100:4 --mem=64G # why\n#SBATCH -t 2-12:30:15 --signal=B:USR1@90\n\
                 #SBATCH -o \"%x-%4j.out\" -e err/%N\n#SBATCH -w gpu[01-02] --export=ALL,A=1 --requeue\nsrun python t.py\n";
    let array = "#!/bin/sh\n#SBATCH --array=0-15:4,20%2\n#SBATCH -n 8 --gpus-per-task=1 --mem-per-cpu=4000 --time=90\n#SBATCH --dependency=afterok:1:2,singleton -o %A_%3a\ntrue\n";
    let gpus = "#!/bin/sh\n#SBATCH -G 16 --cpus-per-gpu=3 --mem-per-gpu=10G -N2 --exclusive -x gpu[3-4] -D /work/b\ntrue\n";
    fuzz(&[nodes, array, gpus], |input| {
        builds_a_job(|builder| {
            sbatch::read("a.sbatch", &String::from_utf8_lossy(input), builder).map(drop)
        })
    });
}

/// Returns whether the text parses. If it does, the value's printed form must parse too.
fn reads_back<T: FromStr + Display>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert!(value.to_string().parse::<T>().is_ok(), "`{value}` cannot be read back");
    true
}

#[test]
fn units_times_and_arrays() {
    let examples = [
        "16G",
        "1.5 TiB",
        "0.25",
        "h100:2",
        "1h30m",
        "2 days",
        "0-49:2,60%8",
        "2031-05-17 09:00",
        "2031-05-17T09:00:00+02:00",
        "8888:80",
        "/a:/b:ro",
    ];
    fuzz(&examples, |input| {
        let text = &String::from_utf8_lossy(input)[..];
        let now = Timestamp::from_millis(1_900_000_000_000);
        let times = [Timestamp::typed, Timestamp::typed_past]
            .map(|read| read(text, now, &TimeZone::UTC).map(|time| time.to_string()).is_ok());
        if let Ok(array) = text.parse::<Array>() {
            assert_eq!(array.to_string().parse::<Array>().unwrap(), array);
            assert_eq!(array.nth(array.count() - 1), Some(array.bounds().1));
        }
        let units = [
            reads_back::<Bytes>(text),
            reads_back::<Seconds>(text),
            reads_back::<Cpus>(text),
            reads_back::<Array>(text),
        ];
        let others = [
            values::gpus(text).is_ok(),
            text.parse::<Port>().is_ok(),
            text.parse::<Mount>().is_ok(),
        ];
        [&times[..], &units, &others].concat().contains(&true)
    });
}

#[test]
fn host_lists() {
    fuzz(&["gpu[01-08,12],login1", "r[1-2]n[008-011] a"], |input| {
        let Ok(names) = hostlist::expand(&String::from_utf8_lossy(input)) else { return false };
        assert!(names.len() <= limits::HOSTS);
        true
    });
}

#[test]
fn policies() {
    let examples = [
        include_str!("../../../../deploy/policies/lab.toml"),
        include_str!("../../../../deploy/policies/company.toml"),
    ];
    fuzz(&examples, |input| {
        let Ok((policy, _)) = Policy::read(&String::from_utf8_lossy(input)) else { return false };
        if policy.check().is_err() {
            return false;
        }
        serde_json::from_slice::<Policy>(&serde_json::to_vec(&policy).unwrap()).unwrap();
        true
    });
}

#[test]
fn traces() {
    let examples = [
        "job_id,user,vc,gpu_num,cpu_num,submit_time,duration\n1,ann,a,8,4,2020-09-01 00:00:00,7200\n2,bo,b,1,1,2020-09-01 00:10:00,60\n",
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\na,4000,1024,1,500,,0,100,0\nb,1000,512,2,1000,,5,50,7\n",
        "JobID|User|Submit|Start|Elapsed|Timelimit|NodeList|AllocTRES\n7|ann|2024-01-01T00:00:00|2024-01-01T00:00:00|01:00:00|2-00:00:00|g[1-2]|cpu=16,gres/gpu=8,mem=64G,node=2\n\
         8_1|bo|2024-01-01T00:10:00|2024-01-01T00:10:00|00:10:00|UNLIMITED|g1|cpu=8,gres/gpu:a100=4,mem=32G,node=1\n",
        "; MaxProcs: 4\n1 0 5 100 2 -1 -1 2 200 -1 1 3 1 -1 1 -1 -1 -1\n2 10 0 50 4 -1 -1 4 60 -1 1 4 1 -1 1 -1 -1 -1\n",
        r#"{"num_nodes": 2, "num_jobs": 3, "rand_seed": 2, "workloads": [{"workload_name": "w", "workload_weight": 0.5, "queue_name": "q",
            "job_classes": [{"class_name": "c", "user_name": "u", "class_weight": 1.0, "deadline_factor": {"val": 10}, "reservation": {"val": 0.5}, "duration": {"val": 60, "std": 5},
            "tasks": [{"type": "map", "priority": 20, "count": {"val": 2, "std": 1}, "time": {"val": 10, "std": 2, "dist": "LOGNORM"}, "max_memory": {"val": 1024},
            "max_vcores": {"val": 1}}]}], "time_distribution": [{"time": 1, "weight": 100}, {"time": 60, "weight": 0}]}]}"#,
    ];
    fuzz(&examples, |input| {
        // A million jobs are within the limit, but would make the fuzzer too slow.
        let has_many_jobs = String::from_utf8_lossy(input)
            .split("num_jobs")
            .skip(1)
            .any(|rest| rest.chars().take(12).filter(char::is_ascii_digit).count() > 2);
        if has_many_jobs {
            return false;
        }
        let Ok(source) = Source::read("trace", input) else { return false };
        let Ok(trace) = read_trace(&source, &node_count(2), None) else { return false };
        let parts = trace.jobs.iter().flat_map(|job| &job.parts);
        let task_count: usize = parts.map(|part| part.spec.tasks().take(1000).count()).sum();
        if task_count < 200
            && let Ok(record) = replay(&trace, &ReplayOptions::default(), &|| {})
        {
            record.metrics(&trace);
        }
        true
    });
}

//! Feeds each parser that remuda has written with mutations of good input. None may panic, and what one
//! accepts must hold up in what comes next. It is in this crate because that can reach them all.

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
    Nodes, ReplayOptions, Sizing, Source, read_trace, replay, replay::player::scheduler_of,
    traces::nodes::inventory,
};

const QUICK_INPUTS: u64 = 500;
/// Inputs that were accepted are mutated further, which reaches deeper than starting afresh does.
const KEPT: usize = 500;
const NUMBERS: &str = "0 -0 -1 1 00 0.0 0.0001 0.5 1e3 1e308 1e-400 NaN inf 255 256 65535 65536 1000000 2147483647 2147483648 4294967295 4294967296 \
                       9007199254740993 9223372036854775807 9223372036854775808 -9223372036854775808 18446744073709551615 18446744073709551616 \
                       340282366920938463463374607431768211456 ９ ٣";
const MARKS: [&str; 44] = [
    "\n", "\r", "\t", " ", "  ", "\0", ",", ";", "|", ":", ": ", "-", "- ", "--", "=", "%", "%%",
    "*", "&a ", "*a", "!", "#", "\"", "'", "\\", "[", "]", "{", "}", "(", "$", "~", "/", "..", ".",
    "+", "?", "é", "ß", "İ", "\u{feff}", "\u{2028}", "😀", "\n---\n",
];

fn mutate(rng: &mut Pcg64, input: &mut Vec<u8>, others: &[Vec<u8>]) {
    let at = rng.random_range(0..=input.len());
    let end = |rng: &mut Pcg64, longest: usize| input.len().min(at + rng.random_range(0..=longest));
    let (range, new): (_, Vec<u8>) = match rng.random_range(0..8) {
        0 => (at..end(rng, 12), Vec::new()),
        1 => (at..end(rng, 1), vec![rng.random()]),
        2 | 3 => (at..end(rng, 1), MARKS.choose(rng).unwrap().as_bytes().into()),
        4 => (at..at, input[at..end(rng, 30)].repeat(rng.random_range(1..40))),
        5 => {
            let other = others.choose(rng).unwrap();
            let from = rng.random_range(0..=other.len());
            (at..end(rng, 10), other[from..other.len().min(from + rng.random_range(1..60))].into())
        }
        _ => {
            let from = at + input[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
            let digits = input[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            (
                from..from + digits,
                NUMBERS.split(' ').collect::<Vec<_>>().choose(rng).unwrap().as_bytes().into(),
            )
        }
    };
    input.splice(range, new);
}

fn name_what_hangs(begun: &mpsc::Receiver<Vec<u8>>) {
    let mut current = Vec::new();
    loop {
        match begun.recv_timeout(Duration::from_secs(10)) {
            Ok(next) => current = next,
            Err(mpsc::RecvTimeoutError::Timeout) => break,
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
    }
    println!("this input takes more than 10 s: {:?}", String::from_utf8_lossy(&current));
    std::process::exit(1);
}

/// `parse` says whether it has accepted the input.
fn fuzz(seeds: &[&str], parse: fn(&[u8]) -> bool) {
    let stated =
        |name, otherwise| std::env::var(name).map_or(otherwise, |text| text.parse().unwrap());
    let inputs = stated("FUZZ_INPUTS", QUICK_INPUTS);
    let seed = stated("FUZZ_SEED", 1);
    let mut rng = Pcg64::seed_from_u64(seed);
    let mut accepted = 0;
    let mut pool: Vec<_> = seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect();
    for seed in seeds.iter() {
        assert!(parse(seed.as_bytes()), "this is no good input to start from:\n{seed}")
    }
    let (watched, begun) = mpsc::channel::<Vec<u8>>();
    // Only a long run is timed.
    (inputs > QUICK_INPUTS).then(move || std::thread::spawn(move || name_what_hangs(&begun)));
    for _ in 0..inputs {
        let among = if rng.random_bool(0.3) { seeds.len() } else { pool.len() };
        let mut input = pool[rng.random_range(0..among)].clone();
        for _ in 0..rng.random_range(1..=3) {
            mutate(&mut rng, &mut input, &pool);
        }
        let _nobody_watches = watched.send(input.clone());
        let outcome = catch_unwind(|| parse(&input));
        if outcome.unwrap_or_else(|_| {
            panic!("with seed {seed}, the input was {:?}", String::from_utf8_lossy(&input))
        }) && input.len() < 4000
        {
            accepted += 1;
            pool.push(input);
            (pool.len() > KEPT).then(|| pool.swap_remove(rng.random_range(seeds.len()..KEPT)));
        }
    }
    println!("seed {seed}: {accepted} of {inputs} inputs were accepted");
    assert!(accepted > 0 && accepted < inputs);
}

/// It must reach the coordinator as it is, and the scheduler must take it or refuse it.
fn as_job(fill: impl FnOnce(&mut JobBuilder) -> Result<(), UserError>) -> bool {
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
        let machine = |name: &str| {
            (name.parse().unwrap(), inventory(Cpus::whole(64), Bytes::gib(512), 8, "H100"))
        };
        let mut scheduler =
            scheduler_of(&["gpu01", "gpu02"].map(machine), &Policy::default()).unwrap();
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
    fuzz(&[flat, roles, array], |input| as_job(|builder| job_file::read(input, builder)));
}

#[test]
fn sbatch_scripts() {
    let nodes = "#!/bin/bash\n#SBATCH -J a --nodes=1-2 --ntasks-per-node=4 -c 2\n#SBATCH --gres=gpu:h100:4 --mem=64G # why\n#SBATCH -t 2-12:30:15 --signal=B:USR1@90\n\
                 #SBATCH -o \"%x-%4j.out\" -e err/%N\n#SBATCH -w gpu[01-02] --export=ALL,A=1 --requeue\nsrun python t.py\n";
    let array = "#!/bin/sh\n#SBATCH --array=0-15:4,20%2\n#SBATCH -n 8 --gpus-per-task=1 --mem-per-cpu=4000 --time=90\n#SBATCH --dependency=afterok:1:2,singleton -o %A_%3a\ntrue\n";
    let gpus = "#!/bin/sh\n#SBATCH -G 16 --cpus-per-gpu=3 --mem-per-gpu=10G -N2 --exclusive -x gpu[3-4] -D /work/b\ntrue\n";
    fuzz(&[nodes, array, gpus], |input| {
        as_job(|builder| {
            sbatch::read("a.sbatch", &String::from_utf8_lossy(input), builder).map(drop)
        })
    });
}

/// What is printed can be typed again.
fn reads_back<T: FromStr + Display>(text: &str) -> bool {
    text.parse::<T>().is_ok_and(|value| {
        assert!(value.to_string().parse::<T>().is_ok(), "`{value}` cannot be read back");
        true
    })
}

#[test]
fn units_times_and_arrays() {
    let seeds = [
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
    fuzz(&seeds, |input| {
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
        hostlist::expand(&String::from_utf8_lossy(input)).is_ok_and(|names| {
            assert!(names.len() <= limits::HOSTS);
            true
        })
    });
}

#[test]
fn policies() {
    let seeds = [
        include_str!("../../../../deploy/policies/lab.toml"),
        include_str!("../../../../deploy/policies/company.toml"),
    ];
    fuzz(&seeds, |input| {
        Policy::read(&String::from_utf8_lossy(input)).is_ok_and(|(policy, _)| {
            let stored = policy.check().map(|()| {
                serde_json::from_slice::<Policy>(&serde_json::to_vec(&policy).unwrap()).unwrap()
            });
            stored.is_ok()
        })
    });
}

#[test]
fn traces() {
    let seeds = [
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
    fuzz(&seeds, |input| {
        let sizing = Sizing { nodes: Some(Nodes::Count(2)), ..Sizing::default() };
        // A million jobs are within the limit, and take too long to be worth it here.
        let is_long = String::from_utf8_lossy(input)
            .split("num_jobs")
            .skip(1)
            .any(|rest| rest.chars().take(12).filter(char::is_ascii_digit).count() > 2);
        let read = (!is_long).then(|| {
            Source::read("trace", input).and_then(|source| read_trace(&source, &sizing, None))
        });
        let Some(Ok(trace)) = read else { return false };
        let tasks = trace
            .jobs
            .iter()
            .flat_map(|job| &job.parts)
            .map(|part| part.spec.tasks().take(1000).count());
        if tasks.sum::<usize>() < 200 {
            drop(
                replay(&trace, &ReplayOptions::default(), &|| {})
                    .map(|replay| replay.metrics(&trace)),
            );
        }
        true
    });
}

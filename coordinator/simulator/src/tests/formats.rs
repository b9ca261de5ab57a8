//! Reading trace files, both clean and as spreadsheets save them.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use remuda_common::base::units::Gpus;

use super::{JOBS, metrics, node_count, read, source};
use crate::{Nodes, ReplayOptions, Sizing, Source};

#[test]
fn a_trace_saved_by_a_spreadsheet_is_the_same_trace() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(JOBS.as_bytes()).unwrap();
    let reversed = JOBS
        .lines()
        .map(|line| line.rsplit(',').collect::<Vec<_>>().join("\t") + "\n")
        .collect::<String>();
    let saved: [Vec<u8>; 12] = [
        JOBS.replace("2020-09-13", "13 Sep 2020").into(),
        JOBS.replace("13:00:00", "15:00:00+02:00").into(),
        JOBS.replace(",1000", ",1.000E+03").into(),
        gzip.finish().unwrap(),
        reversed.into(),
        format!("\u{feff}{}", JOBS.replace('\n', "\r\n")).into(),
        format!("Jobs of September,,\n,,\n{}", JOBS.replace('\n', "\n,,,,,\n\n")).into(),
        JOBS.replace(',', ";")
            .replace("2500.5", "2.500,5")
            .replace("2020-09-13", "13.09.2020")
            .into(),
        JOBS.replace("2020-09-13 13:", "9/13/2020 1:").replace(":00,2500", ":00 PM,2500").into(),
        JOBS.replace("2020-09-13", "13/09/2020").replace(",1000", ",\"1,000\"").into(),
        JOBS.replace("gpu_num,submit_time", "GPU Num, Submit_Time ").replace(",8,", ",8.0,").into(),
        format!("\u{feff}{JOBS}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let clean = read(JOBS, &node_count(2)).unwrap();
    for bytes in saved {
        let trace = read(&bytes, &node_count(2)).unwrap();
        assert_eq!(
            (&trace.jobs, trace.skipped.count()),
            (&clean.jobs, 0),
            "{}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn what_is_ambiguous_or_missing_is_named() {
    for (text, cause) in [
        (JOBS.replace("2020-09-13", "01/02/2020"), "line 2: the order of day, month and year"),
        (JOBS.replace(',', ";").replace("1000", "1.000"), "could be thousands or a fraction"),
        (JOBS.replace("1000", "1.23E+07"), "rounded by a spreadsheet"),
        (JOBS.replace("1,ann", "1,\"ann"), "line 2: a quote mark is not closed"),
        (
            "gpu_num,submit_time,duration\n1,44087,5\n1,44087.0011574,5".to_owned(),
            "a spreadsheet's day numbers",
        ),
        ("JobID,Submit,Elapsed,NCPUS\n1,0,1:30,1".to_owned(), "could be hours or minutes"),
        (
            "JobID,Submit,Elapsed,NCPUS,Timelimit\n1,0,01:30,1,2 days".to_owned(),
            "`Timelimit` is not a duration",
        ),
        ("gpu_num,submit_time,duration\n".to_owned(), "has no rows"),
        (JOBS.replace("duration", "length"), "no column `duration`"),
        (JOBS.replace("job_id", "duration"), "two columns `duration`"),
        ("hello".to_owned(), "no format that can be replayed"),
    ] {
        let error = read(text, &node_count(2)).err().unwrap();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn unusable_rows_and_jobs_too_large_are_counted() {
    let text = format!(
        "{JOBS}4,bo,a,,5,5\n5,bo,a,1,5,-1\n6,bo,a,n/a,5,5\n7,bo,a,17,5,5\n8,bo,a,9999999999,5,5\n"
    );
    let result = metrics(&read(text, &node_count(2)).unwrap(), ReplayOptions::fifo());
    assert_eq!((result.jobs, result.skipped_rows, result.too_large), (3, 3, 2));
    assert!(
        result.skipped.to_string().contains("1: `gpu_num` is empty (first on line 5)"),
        "{}",
        result.skipped
    );
}

#[test]
fn jobs_are_cut_to_the_listed_nodes_and_a_row_of_totals_is_no_node() {
    let list = "sn,cpu_milli,memory_mib,gpu\na,9000,9000,4\nb,9000,9000,4\nc,9000,9000,4\nTotal,27000,27000,12";
    let trace = read(JOBS, &Sizing { nodes: Some(Nodes::List(source(list))), ..Sizing::default() })
        .unwrap();
    let result = metrics(&trace, ReplayOptions::fifo());
    assert_eq!((result.jobs, result.skipped_rows, result.max_wait_s), (3, 1, 900.0));
}

#[test]
fn an_swf_log_is_backfilled_by_requested_time() {
    let line = |id, submit, run, size, limit| {
        format!("{id} {submit} 0 {run} {size} -1 -1 {size} {limit} -1 1 1 1 -1 -1 -1 -1 -1\n")
    };
    let log = format!(
        "; MaxProcs: 4\n{}{}{}{}",
        line(1, 0, 100, 3, 100),
        line(2, 1, 50, 4, 50),
        line(3, 2, 10, 1, 90),
        line(4, 3, 10, 1, 200)
    );
    for log in [log.clone(), format!("A title\n{}", log.replace(' ', ";").replace('\n', "\r\n"))] {
        let trace = read(log, &Sizing::default()).unwrap();
        let waits = [ReplayOptions::fifo(), ReplayOptions::easy()]
            .map(|options| metrics(&trace, options).mean_wait_s * 4.0);
        assert_eq!(waits, [99.0 + 148.0 + 147.0, 99.0 + 147.0]);
    }
}

#[test]
fn a_sacct_dump_brings_its_gangs_its_gpus_and_its_nodes() {
    let dump = "JobID|User|Submit|Start|Elapsed|Timelimit|NodeList|AllocTRES|JobName
7|ann|2024-01-01T00:00:00|2024-01-01T00:00:00|01:00:00|2-00:00:00|g[1-2]|cpu=16,gres/gpu=8,gres/gpu:a100=8,mem=64G,node=2|\"a
8|bo|2024-01-01T00:10:00|2024-01-01T00:10:00|10:00|UNLIMITED|g1|cpu=8,gres/gpu:a100=4,mem=32G,node=1|b
9|bo|2024-01-01T00:20:00|None|00:00:00|10|None assigned||c\n";
    let trace = read(dump, &Sizing::default()).unwrap();
    let role = &trace.jobs[0].parts[0].spec.roles[0];
    assert_eq!((role.replicas, role.gpus, trace.skipped.count()), (2, Gpus::whole(4), 1));
    assert_eq!(
        trace.clusters[0].nodes.iter().map(|node| node.inventory.gpus.len()).collect::<Vec<_>>(),
        [8, 4]
    );
    assert_eq!(metrics(&trace, ReplayOptions::fifo()).max_wait_s, 0.0);

    let smaller = Sizing {
        remove_nodes: vec!["g1".parse().unwrap()],
        add_nodes: 1,
        like: "g2".parse().ok(),
        ..Sizing::default()
    };
    assert_eq!(metrics(&read(dump, &smaller).unwrap(), ReplayOptions::fifo()).max_wait_s, 3000.0);
}

#[test]
fn a_workbook_and_a_truncated_archive_are_refused() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(JOBS.as_bytes()).unwrap();
    let archive = gzip.finish().unwrap();
    for (bytes, cause) in [
        (&b"PK\x03\x04\x14\x00\x06\x00"[..], "trace is not text"),
        (&archive[..archive.len() / 2], "cannot read trace"),
    ] {
        let error = Source::read("trace", bytes).err().unwrap();
        assert!(error.message.contains(cause), "{error}");
    }
}

use std::{
    fs::{self, File},
    path::Path,
};

use crate::{
    exit_marker::{ExitMarker, cancel_start, claim, expect},
    frame::{Frames, Stream, without_times},
    reader::LogReader,
    session::{Exec, Message, Size},
    setup::{Limits, Setup, Warning},
    writer::{Fill, Refusal, Writer},
};

const LIMIT: u64 = 16 * 1024;

fn writer(directory: &Path) -> Writer {
    Writer::new(directory.into(), LIMIT, |_| u64::MAX)
}

fn size_of_files(directory: &Path) -> u64 {
    fs::read_dir(directory).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

fn reader(directory: &Path) -> LogReader {
    LogReader::new(directory.into(), LIMIT, |path| File::open(path))
}

/// Reads a log in small pieces, and returns each byte with its offset and stream.
fn read_all(reader: &mut LogReader, mut offset: u64) -> Vec<(u64, Stream, u8)> {
    let mut all = Vec::new();
    loop {
        let (frames, more) = reader.read(offset, 300).unwrap();
        for frame in Frames(&frames) {
            all.extend((frame.offset..).zip(frame.bytes).map(|(at, b)| (at, frame.stream, *b)));
            offset = frame.end();
        }
        if !more {
            return all;
        }
    }
}

fn write_pattern(writer: &mut Writer, writes: usize) -> Vec<(u64, Stream, u8)> {
    let mut all = Vec::new();
    for write in 0..writes {
        let stream = if write % 3 == 0 { Stream::Stderr } else { Stream::Stdout };
        let bytes: Vec<u8> = (0..write * 37 % 200).map(|n| (n * 7 + write) as u8).collect();
        writer.write(stream, &bytes);
        all.extend((all.len() as u64..).zip(bytes).map(|(at, byte)| (at, stream, byte)));
    }
    all
}

#[test]
fn a_log_reads_back_from_any_offset() {
    let directory = tempfile::tempdir().unwrap();
    let written = write_pattern(&mut writer(directory.path()), 120);
    let mut reader = reader(directory.path());
    for offset in [5000, 0, 1, 2047, 4000, 3999, written.len()] {
        assert_eq!(read_all(&mut reader, offset as u64), written[offset..], "from {offset}");
    }
    assert_eq!(reader.end().unwrap(), written.len() as u64);
}

#[test]
fn past_its_limit_a_log_loses_one_piece_from_the_middle() {
    let directory = tempfile::tempdir().unwrap();
    let written = write_pattern(&mut writer(directory.path()), 2000);
    let frames_past_their_segments = 8 * 220;
    assert!(size_of_files(directory.path()) <= LIMIT + frames_past_their_segments);

    let read = read_all(&mut reader(directory.path()), 0);
    let head = read.iter().zip(&written).take_while(|(a, b)| a == b).count();
    assert!(written.ends_with(&read[head..]));
    assert!(head > 6000 && read.len() - head > 5000, "{head} of {}", read.len());
}

#[test]
fn a_writer_that_waits_for_trims_loses_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut writer = writer(directory.path());
    let mut reader = reader(directory.path());
    let mut read = Vec::new();
    for _ in 0..2000 {
        if let Err(refusal) = writer.try_write(Stream::Stdout, &[7; 100], Fill::ToLimit) {
            assert!(matches!(refusal, Refusal::Full(_)));
            read.extend(read_all(&mut reader, read.len() as u64));
            reader.trim(read.len() as u64).unwrap();
            writer.try_write(Stream::Stdout, &[7; 100], Fill::ToLimit).unwrap();
        }
        assert!(size_of_files(directory.path()) <= LIMIT + 8 * 121);
    }
    for _ in 0..1000 {
        writer.try_write(Stream::Stdout, &[7; 100], Fill::PastLimit).unwrap();
    }
    read.extend(read_all(&mut reader, read.len() as u64));
    assert!(read.into_iter().eq((0..300_000).map(|at| (at, Stream::Stdout, 7))));
    assert_eq!(reader.end().unwrap(), 300_000);
}

#[test]
fn a_log_takes_only_its_share_of_a_small_disk() {
    let directory = tempfile::tempdir().unwrap();
    let mut writer = Writer::new(directory.path().into(), 1 << 30, |_| 1 << 20);
    for _ in 0..4000 {
        writer.write(Stream::Stdout, &[7; 1003]);
    }
    assert!(size_of_files(directory.path()) <= 1 << 20);
}

#[test]
fn frames_with_and_without_a_time_read_as_one_log() {
    let directory = tempfile::tempdir().unwrap();
    let first_release = [&[1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 3][..], b"old"].concat();
    fs::write(directory.path().join("0.log"), &first_release).unwrap();
    crate::writer::append_to_closed_log(directory.path(), 3, b"new").unwrap();
    let (frames, _) = reader(directory.path()).read(0, 300).unwrap();
    let read: Vec<_> = Frames(&frames).map(|frame| (frame.bytes, frame.time.is_some())).collect();
    assert_eq!(read, [(&b"old"[..], false), (&b"new"[..], true)]);
    let second = [&[2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 3][..], b"new"].concat();
    assert_eq!(without_times(&frames), [first_release, second].concat());
}

#[test]
fn what_cannot_be_written_becomes_a_gap() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("log");
    let mut writer = writer(&directory);
    writer.write(Stream::Stdout, b"lost");
    fs::create_dir(&directory).unwrap();
    writer.write(Stream::Stdout, b"k");
    assert_eq!(read_all(&mut reader(&directory), 0), [(4, Stream::Stdout, b'k')]);
}

#[test]
fn forged_files_yield_nothing() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("0.log"), [1; 500]).unwrap();
    fs::create_dir(directory.path().join("7.log")).unwrap();
    File::create(directory.path().join("9.log")).unwrap().set_len(1 << 40).unwrap();
    assert_eq!(read_all(&mut reader(directory.path()), 0), []);
}

#[test]
fn messages_read_back_and_no_part_of_one_passes_for_it() {
    let command = vec!["echo".into(), "".into(), "a 'b' $c\n".into()];
    let exec = Exec {
        command,
        env: vec!["A=é".into()],
        directory: Some("/a".into()),
        terminal: Some(Size::DEFAULT),
    };
    for message in [
        Message::Exec(exec),
        Message::Attach(Size::DEFAULT, 7),
        Message::Connect(8888),
        Message::Eof,
    ] {
        let bytes = message.encode();
        assert_eq!(Message::read(&mut &bytes[..]).unwrap(), message);
        assert!((0..bytes.len()).all(|cut| Message::read(&mut &bytes[..cut]).is_err()));
    }
    assert!(Message::read(&mut &b"1\xff\xff\xff\xff"[..]).is_err());
}

#[test]
fn a_setup_reads_back_from_its_arguments() {
    let setup = Setup {
        workdir: "/data/output=x".to_owned(),
        warning: Some(Warning { signal: 10, is_for_script: true }),
        limits: Limits { umask: Some(0o77), soft: vec![(3, u64::MAX), (7, 1024)] },
        ..Setup::default()
    };
    assert_eq!(Setup::from_arguments(&setup.to_arguments()), Some(setup));
}

#[test]
fn a_start_is_either_cancelled_or_made_and_never_both() {
    let directory = tempfile::tempdir().unwrap();
    expect(directory.path()).unwrap();
    assert_eq!(cancel_start(directory.path()).unwrap(), ExitMarker::NeverStarted);
    assert!(claim(directory.path()).is_err());

    expect(directory.path()).unwrap();
    claim(directory.path()).unwrap();
    assert_eq!(cancel_start(directory.path()).unwrap(), ExitMarker::Unfinished);
}

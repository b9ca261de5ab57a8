//! Tests of listing, packing, chunking and unpacking, on temporary directories.

use std::{
    fs, io,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use remuda_common::{
    base::{limits, units::Bytes},
    job::bundle::Digest,
};
use tar::{Builder, EntryType, Header};
use tempfile::{TempDir, tempdir};

use crate::{
    Listing, Reach, pack::Chunker, paths::inner_link, reach, sparse::have_same_content, unpack,
};

fn directory_with(files: &[(&str, &str)]) -> TempDir {
    let directory = tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    directory
}

fn packed(directory: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    Listing::of_workspace(directory, limits::BUNDLE).unwrap().pack(&mut archive).unwrap();
    archive
}

#[test]
fn a_workspace_comes_back_without_what_git_ignores() {
    let long = format!("{}/é $x 'y'.py", "deep/".repeat(30).trim_end_matches('/'));
    let source = directory_with(&[
        (".gitignore", "*.log\r\ndata/\r\n"),
        (".remudaignore", "!keep.log"),
        (".git/config", ""),
        (".env.example", "a"),
        ("a.log", ""),
        ("keep.log", "kept"),
        ("data/big", ""),
        ("run.sh", "echo"),
        (&long, "print()"),
    ]);
    fs::set_permissions(source.path().join("run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink(source.path().join("run.sh"), source.path().join("deep/link")).unwrap();

    let copy = tempdir().unwrap();
    let mut files = Vec::new();
    unpack(&mut &packed(source.path())[..], copy.path(), |path, stamp| {
        files.extend(stamp.map(|_| path.display().to_string()));
        Some(path.into())
    })
    .unwrap();
    assert_eq!(
        files,
        [".env.example", ".gitignore", ".remudaignore", &long, "deep/link", "keep.log", "run.sh"]
    );
    assert_eq!(fs::read_link(copy.path().join("deep/link")).unwrap(), Path::new("../run.sh"));
    assert_eq!(
        fs::metadata(copy.path().join("run.sh")).unwrap().permissions().mode() & 0o100,
        0o100
    );
    fs::File::open(source.path().join("run.sh"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert_eq!(
        packed(copy.path()),
        packed(source.path()),
        "an upload depends on neither its times nor its location"
    );
}

#[test]
fn what_git_tracks_is_sent_though_it_is_ignored() {
    let source = directory_with(&[
        (".gitignore", "*.json"),
        (".remudaignore", "big/"),
        ("a.json", ""),
        ("b.json", ""),
        ("big/c.json", ""),
    ]);
    for arguments in [&["init", "--quiet"][..], &["add", "--force", "a.json", "big/c.json"]] {
        assert!(
            std::process::Command::new("git")
                .args(arguments)
                .current_dir(&source)
                .status()
                .unwrap()
                .success()
        );
    }
    let listing = Listing::of_workspace(source.path(), limits::BUNDLE).unwrap();
    assert_eq!(
        ["a.json", "b.json", "big"].map(|name| listing.has(name.as_ref())),
        [true, false, false]
    );
}

#[test]
fn an_upload_is_refused_over_its_limit_or_with_a_link_that_leads_out() {
    let source = directory_with(&[("a", "12345")]);
    let error =
        |max_size| Listing::of_workspace(source.path(), Bytes(max_size)).err().unwrap().to_string();
    assert!(error(4).contains("over the limit"));
    symlink("../other", source.path().join("out")).unwrap();
    assert!(error(5).contains("the link out leads outside its directory, to ../other"));
}

#[test]
fn a_listing_that_another_would_take_over_the_limit_stays_as_it_is() {
    let source = directory_with(&[("ck/model", "weights")]);
    let list = || Listing::of_workspace(source.path(), limits::BUNDLE).unwrap();
    let mut outputs = list();
    let mut checkpoint = list();
    checkpoint.size = limits::BUNDLE;
    let appended = outputs.append_renamed(checkpoint, "ck".as_ref(), "ck.other".as_ref());
    assert_eq!(appended.unwrap_err().message, "it is over the limit of 48 GiB");
    let mut archive = Vec::new();
    outputs.pack(&mut archive).unwrap();
    assert_eq!(archive, packed(source.path()));
}

#[test]
fn no_archive_reaches_outside_its_directory() {
    use EntryType::{Fifo, Link, Regular, Symlink};
    for (entries, words) in [
        (&[(Regular, "../escaped", "")][..], "leads outside"),
        (&[(Regular, "/escaped", "")], "leads outside"),
        (&[(Symlink, "a", "..")], "leads outside"),
        (&[(Symlink, "a/b", "/etc")], "leads outside"),
        (&[(Symlink, "a", "b/../..")], "leads outside"),
        (&[(Link, "a", "../secret")], "leads outside"),
        (&[(Symlink, "a/b/up", "../.."), (Link, "top", "a/b/up")], "leads outside"),
        (&[(Symlink, "here", "."), (Symlink, "here/up", "..")], "is a link"),
        (&[(Regular, "planted/escaped", "")], "is a link"),
        (&[(Fifo, "pipe", "")], "not a file"),
    ] {
        let mut archive = Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_size(0);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        let outer = directory_with(&[("secret", ""), ("inner/own", "")]);
        symlink("..", outer.path().join("inner/planted")).unwrap();
        let error = unpack(
            &mut &archive.into_inner().unwrap()[..],
            &outer.path().join("inner"),
            |path, _| Some(path.into()),
        );
        assert!(error.unwrap_err().to_string().contains(words), "{entries:?}");
        assert_eq!(fs::read_dir(&outer).unwrap().count(), 2, "{entries:?}");
    }
}

#[test]
fn holes_survive_however_many_a_file_has() {
    for extents in [0u64, 1, 3, 4, 24, 25, 17_000] {
        let source = directory_with(&[("z", "after")]);
        let file = fs::File::create(source.path().join("sparse")).unwrap();
        let offset = |index: u64| index * 8192 + (index % 2) * 4096 + 100;
        for index in 0..extents {
            file.write_all_at(&index.to_be_bytes(), offset(index)).unwrap();
        }
        file.write_all_at(b"end", (1 << 40) + 5).unwrap();
        file.set_len((1 << 40) + 8 + extents % 2 * 1_000_000).unwrap();

        let copy = tempdir().unwrap();
        unpack(&mut &packed(source.path())[..], copy.path(), |path, _| Some(path.into())).unwrap();
        let open = |directory: &TempDir| fs::File::open(directory.path().join("sparse")).unwrap();
        assert!(have_same_content(&open(&source), &open(&copy)).unwrap(), "{extents}");
        assert!(open(&copy).metadata().unwrap().blocks() * 512 < 200 << 20);
        assert_eq!(fs::read(copy.path().join("z")).unwrap(), b"after");
        file.write_all_at(b"x", 1 << 39).unwrap();
        assert!(!have_same_content(&open(&copy), &open(&source)).unwrap());
    }
}

#[test]
fn a_file_is_packed_once_and_keeps_its_other_names_if_its_first_is_skipped() {
    let source = directory_with(&[("a", &"x".repeat(100_000))]);
    let long_name = "c".repeat(200);
    for name in ["b", &long_name] {
        fs::hard_link(source.path().join("a"), source.path().join(name)).unwrap();
    }
    let archive = packed(source.path());
    assert!(archive.len() < 110_000);

    let copy = tempdir().unwrap();
    unpack(&mut &archive[..], copy.path(), |path, stamp| {
        assert_eq!(stamp.unwrap().size, 100_000);
        (path != Path::new("a")).then(|| path.into())
    })
    .unwrap();
    assert_eq!(fs::read_dir(&copy).unwrap().count(), 2);
    let metadata = fs::metadata(copy.path().join(long_name)).unwrap();
    assert_eq!((metadata.len(), metadata.nlink()), (100_000, 2));
}

#[test]
fn a_link_through_another_link_is_normalised() {
    assert_eq!(
        inner_link("a/b".as_ref(), "../here/../c".as_ref(), &[]),
        Some(PathBuf::from("../c"))
    );
}

#[test]
fn patterns_match_what_a_shell_would() {
    use Reach::{Apart, Inside, OnTheWay};
    for (pattern, path, expected) in [
        ("", "a/b", Inside),
        ("out", "out/a/b", Inside),
        ("out", "outer", Apart),
        ("runs/*/best.pt", "runs/1", OnTheWay),
        ("runs/*/best.pt", "runs/1/best.pt", Inside),
        ("*.pt", "a/b.pt", Apart),
        ("**/*.pt", "b.pt", Inside),
        ("**/*.pt", "a/b/c.pt", Inside),
        ("**/*.pt", "a/b", OnTheWay),
    ] {
        assert_eq!(reach(pattern.as_ref(), path.as_ref()), expected, "{pattern} {path}");
    }
}

#[test]
fn an_insertion_changes_few_chunks() {
    let noise: Vec<_> =
        (0..400_000u32).flat_map(|number| Digest::of(&number.to_be_bytes()).0).collect();
    let chunks = |content: &[u8]| {
        let mut all = Vec::new();
        let mut chunker = Chunker {
            buffer: Vec::new(),
            emit: |_, chunk| {
                all.push(chunk);
                Ok(())
            },
        };
        io::Write::write_all(&mut chunker, content).unwrap();
        chunker.finish().unwrap();
        assert!(all.concat() == content);
        all
    };
    let before = chunks(&noise);
    let after = chunks(&[b"new", &noise[..]].concat());
    assert!(before.len() > 5 && before[1..] == after[1..]);
}

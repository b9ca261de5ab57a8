//! Tests of trees that are hard to walk.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::tempdir;

use super::{Cursor, measure, path_of, remove};

fn usage_of(directory: &Path) -> super::DiskUsage {
    measure(directory, Instant::now() + Duration::from_secs(3600)).unwrap()
}

#[test]
fn a_deep_tree_with_branches_is_counted_and_removed_on_a_small_stack() {
    let outer = tempdir().unwrap();
    let mut cursor = Cursor::new(outer.path()).unwrap();
    cursor.create(&PathBuf::from_iter(["tree"; 5001])).unwrap();
    // The walk returns to each of these directories after it has closed it.
    for depth in 1..=100 {
        let directory = path_of(cursor.open(&PathBuf::from_iter(vec!["tree"; depth])).unwrap());
        for name in ["a", "m", "z"] {
            fs::write(directory.join(format!("{name}{depth}")), "").unwrap();
        }
    }
    let tree = outer.path().join("tree");
    let work = move || {
        assert_eq!(usage_of(&tree).files, 5300);
        remove(&tree).unwrap();
        assert!(!tree.exists());
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn links_are_not_followed_and_holes_and_second_names_take_no_space() {
    let outer = tempdir().unwrap();
    let tree = outer.path().join("tree");
    fs::create_dir_all(tree.join("closed")).unwrap();
    fs::write(outer.path().join("kept"), vec![1; 4 << 20]).unwrap();
    symlink(outer.path(), tree.join("link")).unwrap();
    mknodat(CWD, tree.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    File::create(tree.join("sparse")).unwrap().set_len(1 << 40).unwrap();
    fs::write(tree.join("first"), vec![1; 1 << 20]).unwrap();
    fs::hard_link(tree.join("first"), tree.join("closed/second")).unwrap();
    assert!(usage_of(&tree).bytes.0 < 3 << 19);

    fs::set_permissions(tree.join("closed"), Permissions::from_mode(0o0)).unwrap();
    remove(&tree).unwrap();
    assert!(!tree.exists() && outer.path().join("kept").exists());
    remove(&tree).unwrap();
}

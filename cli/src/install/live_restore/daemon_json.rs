//! Sets `live-restore` in Docker's `daemon.json`, and changes no other byte of it. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use remuda_client::files::{PUBLIC, directory_of, if_present, replace};
use serde_json::value::RawValue;

use crate::local::files::{MAX_CONFIG, read_up_to};

const KEY: &str = "live-restore";
const NEW_FILE: &str = "{\n  \"live-restore\": true\n}\n";

/// A change that has been made to the file, with what is needed to undo it.
pub enum Edit {
    Created { file: PathBuf, created_directory: bool },
    Replaced { file: PathBuf, old_text: String, metadata: Box<Metadata> },
}

impl Edit {
    /// Gives None if the file has the setting already.
    pub fn apply(path: &Path) -> anyhow::Result<Option<Self>> {
        let left_alone = || format!("{} is left alone", path.display());
        if if_present(fs::symlink_metadata(path)).with_context(left_alone)?.is_none() {
            return Self::create(path).map(Some);
        }
        // A symbolic link stays as it is, and its target is replaced.
        let file = fs::canonicalize(path).with_context(left_alone)?;
        let metadata = fs::metadata(&file).with_context(left_alone)?;
        let old_text = read(&file, &metadata).with_context(left_alone)?;
        let new_text = with_live_restore(&old_text)
            .context("it is not a valid JSON object")
            .with_context(left_alone)?;
        if new_text == old_text {
            return Ok(None);
        }
        write_like(&file, &new_text, &metadata)?;
        Ok(Some(Self::Replaced { file, old_text, metadata: metadata.into() }))
    }

    fn create(file: &Path) -> anyhow::Result<Self> {
        let directory = directory_of(file);
        let created_directory = !directory.exists();
        if created_directory {
            fs::create_dir(directory)
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        replace(file, NEW_FILE.as_bytes(), PUBLIC)?;
        Ok(Self::Created { file: file.to_owned(), created_directory })
    }

    pub fn undo(self) -> anyhow::Result<()> {
        match self {
            Self::Created { file, created_directory } => {
                fs::remove_file(&file)?;
                if created_directory {
                    fs::remove_dir(directory_of(&file))?;
                }
                Ok(())
            }
            Self::Replaced { file, old_text, metadata } => write_like(&file, &old_text, &metadata),
        }
    }
}

fn read(file: &Path, metadata: &Metadata) -> anyhow::Result<String> {
    // `--config-file /dev/null` is a common way to run dockerd with no file.
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_CONFIG.0, "it is larger than {MAX_CONFIG}");
    String::from_utf8(read_up_to(file, MAX_CONFIG)?).context("it is not UTF-8 text")
}

/// Replaces the file's content, and gives it the mode and the owner in `metadata`.
fn write_like(file: &Path, text: &str, metadata: &Metadata) -> anyhow::Result<()> {
    replace(file, text.as_bytes(), metadata.mode() & 0o7777)?;
    chown(file, Some(metadata.uid()), Some(metadata.gid()))
        .with_context(|| format!("cannot give {} back to its owner", file.display()))
}

/// Edits the text rather than printing it afresh, which would lose its order and layout.
fn with_live_restore(text: &str) -> serde_json::Result<String> {
    if text.trim().is_empty() {
        return Ok(NEW_FILE.to_owned());
    }
    let settings: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
    // Each raw value is a slice of `text`, so its address gives its position.
    let start_of = |value: &RawValue| value.get().as_ptr().addr() - text.as_ptr().addr();
    let end_of = |value: &RawValue| start_of(value) + value.get().len();

    let mut edited = text.to_owned();
    if let Some(value) = settings.get(KEY) {
        edited.replace_range(start_of(value)..end_of(value), "true");
        return Ok(edited);
    }
    let Some(end_of_last_value) = settings.values().map(|value| end_of(value)).max() else {
        return Ok(NEW_FILE.to_owned());
    };
    // The new key is indented as the first one is.
    let body = text.trim_start().trim_start_matches('{');
    let indent = &body[..body.len() - body.trim_start().len()];
    edited.insert_str(end_of_last_value, &format!(",{indent}\"{KEY}\": true"));
    Ok(edited)
}

#[cfg(test)]
mod tests {
    use super::{NEW_FILE, with_live_restore};

    #[test]
    fn only_the_setting_changes() {
        for (before, after) in [
            ("", NEW_FILE),
            (" {\n}\n", NEW_FILE),
            (r#"{"z":1.50,"a":"é}"}"#, r#"{"z":1.50,"a":"é}","live-restore": true}"#),
            ("{\n\t\"z\": [ 1 ]\n}\n", "{\n\t\"z\": [ 1 ],\n\t\"live-restore\": true\n}\n"),
            (r#"{ "live-restore" : false, "a": 1 }"#, r#"{ "live-restore" : true, "a": 1 }"#),
            (r#"{"live-restore":true}"#, r#"{"live-restore":true}"#),
            (
                r#"{"a":{"live-restore":false}}"#,
                r#"{"a":{"live-restore":false},"live-restore": true}"#,
            ),
        ] {
            assert_eq!(with_live_restore(before).unwrap(), after);
        }
    }

    #[test]
    fn anything_but_one_json_object_is_refused() {
        for text in ["[]", "null", "{", r#"{"a": 1,}"#, "{} {}", "// note\n{}"] {
            assert!(with_live_restore(text).is_err(), "{text}");
        }
    }
}

//! Edits a TOML configuration file, and keeps the admin's other lines and comments as they are.

use std::path::{Path, PathBuf};

use remuda_client::files::{directory_of, replace};
use remuda_common::base::error::UserError;
use serde::de::DeserializeOwned;
use toml_edit::{DocumentMut, InlineTable, Item, Value};

use crate::local::files;

/// A configuration file in memory. A setter leaves a line alone if it has the value already.
pub struct ConfigFile {
    path: PathBuf,
    /// The text on disk, or `None` if saving must write the file in any case.
    saved: Option<String>,
    document: DocumentMut,
}

impl ConfigFile {
    /// Reads a file. If there is none, the text starts as `new_file_text`.
    pub fn open(path: &Path, new_file_text: &str) -> anyhow::Result<Self> {
        if !path.exists() {
            return Self::replacing(path, new_file_text);
        }
        let mut file = Self::replacing(path, &files::read_text(path, files::MAX_CONFIG)?)?;
        file.saved = Some(file.document.to_string());
        Ok(file)
    }

    /// A file with this text, whatever is at `path` now.
    pub fn replacing(path: &Path, text: &str) -> anyhow::Result<Self> {
        files::parse_toml::<toml::Table>(text, path)?;
        Ok(Self { path: path.to_owned(), saved: None, document: text.parse()? })
    }

    pub fn get_text(&self, key: &str) -> Option<&str> {
        self.document.get(key)?.as_str()
    }

    pub fn set(&mut self, key: &str, text: impl ToString) {
        let text = text.to_string();
        if self.get_text(key) != Some(&text) {
            self.document[key] = toml_edit::value(text);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.document.remove(key);
    }

    /// Sets a key unless the file has it.
    pub fn set_default(&mut self, key: &str, text: impl ToString) {
        if self.document.get(key).is_none() {
            self.set(key, text);
        }
    }

    /// Sets a key in a table. If `table` names something other than a table, [`Self::read`] reports that.
    pub fn set_in(&mut self, table: &str, key: &str, text: impl ToString) {
        let table = self.document.entry(table).or_insert(Item::Value(InlineTable::new().into()));
        let text = text.to_string();
        if let Some(table) = table.as_table_like_mut()
            && table.get(key).and_then(Item::as_str) != Some(&text)
        {
            table.insert(key, toml_edit::value(text));
        }
    }

    /// Adds a value to a list, unless the list has it.
    pub fn add_to(&mut self, list: &str, text: impl ToString) {
        let list =
            self.document.entry(list).or_insert(Item::Value(Value::Array(Default::default())));
        let text = text.to_string();
        if let Some(list) = list.as_array_mut()
            && !list.iter().any(|item| item.as_str() == Some(&text))
        {
            list.push(text);
        }
    }

    /// Parses the file as it would be saved.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, UserError> {
        files::parse_toml(&self.document.to_string(), &self.path)
    }

    /// Writes the file if it has changed, and returns whether it has.
    pub fn save(&self, mode: u32) -> anyhow::Result<bool> {
        let text = self.document.to_string();
        if self.saved.as_ref() == Some(&text) {
            return Ok(false);
        }
        std::fs::create_dir_all(directory_of(&self.path))?;
        replace(&self.path, text.as_bytes(), mode)?;
        Ok(true)
    }
}

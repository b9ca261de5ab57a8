//! A configuration file that a command changes, and whose other lines stay as the admin has them.

use std::path::{Path, PathBuf};

use remuda_client::files::{directory_of, replace};
use remuda_common::base::error::UserError;
use serde::de::DeserializeOwned;
use toml_edit::{DocumentMut, InlineTable, Item, Value};

use crate::local::files;

pub struct Settings {
    path: PathBuf,
    saved: Option<String>,
    document: DocumentMut,
}

impl Settings {
    /// `first` is the text of a file that is not there yet.
    pub fn open(path: &Path, first: &str) -> anyhow::Result<Self> {
        let saved = path.exists().then(|| files::read_text(path, files::MAX_CONFIG)).transpose()?;
        let this = Self::in_place_of(path, saved.as_deref().unwrap_or(first))?;
        Ok(Self { saved: saved.map(|_| this.document.to_string()), ..this })
    }

    pub fn in_place_of(path: &Path, text: &str) -> anyhow::Result<Self> {
        files::parse_toml::<toml::Table>(text, path)?;
        Ok(Self { path: path.to_owned(), saved: None, document: text.parse()? })
    }

    pub fn text_of(&self, key: &str) -> Option<&str> {
        self.document.get(key)?.as_str()
    }

    pub fn set(&mut self, key: &str, text: impl ToString) {
        let text = text.to_string();
        if self.text_of(key) != Some(&text) {
            self.document[key] = toml_edit::value(text);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.document.remove(key);
    }

    pub fn set_unless_stated(&mut self, key: &str, text: impl ToString) {
        if self.document.get(key).is_none() {
            self.set(key, text);
        }
    }

    /// A key that holds something else is left for [`Self::read`] to complain of.
    pub fn set_in(&mut self, table: &str, key: &str, text: impl ToString) {
        let table = self.document.entry(table).or_insert(Item::Value(InlineTable::new().into()));
        let text = text.to_string();
        if let Some(table) = table
            .as_table_like_mut()
            .filter(|table| table.get(key).and_then(Item::as_str) != Some(&text))
        {
            table.insert(key, toml_edit::value(text));
        }
    }

    pub fn add_to(&mut self, list: &str, text: impl ToString) {
        let list =
            self.document.entry(list).or_insert(Item::Value(Value::Array(Default::default())));
        let text = text.to_string();
        if let Some(list) =
            list.as_array_mut().filter(|list| list.iter().all(|item| item.as_str() != Some(&text)))
        {
            list.push(text);
        }
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, UserError> {
        files::parse_toml(&self.document.to_string(), &self.path)
    }

    /// Says whether anything has changed.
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
